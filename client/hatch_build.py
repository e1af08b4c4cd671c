"""Builds `whicharm_client` from the service's `whicharm/client`, so that git holds one copy."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "whicharm_client"


# The number of its type arguments differs between versions of hatchling.
class ClientSource(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # An sdist carries the source and the licence. A checkout has them further up.
        in_sdist = (root / PACKAGE).is_dir()
        source = root / PACKAGE if in_sdist else root.parent / "service" / "whicharm" / "client"
        files = {path: f"{PACKAGE}/{path.name}" for path in (*source.glob("*.py"), source / "py.typed")}
        if self.target_name == "sdist":
            files[(root if in_sdist else root.parent) / "LICENSE"] = "LICENSE"
        elif not in_sdist:
            build_data["extra_metadata"][str(root.parent / "LICENSE")] = "LICENSE"
        build_data["force_include"].update({str(path): name for path, name in files.items()})
