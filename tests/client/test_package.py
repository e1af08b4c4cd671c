"""The npm package as it is packed: its installation, types, size, fake and provider for servers."""

import gzip
import json
import subprocess

import pytest

from tests.support import node
from tests.support.docs import code_blocks
from tests.support.servers import serve, wait_for
from whicharm.web.openapi.document import document

USE = """
import { Client, type Decision, Problem } from "whicharm";
import { FakeClient } from "whicharm/testing";

const ab: Client = new FakeClient({ checkout: "new" });
const decision: Decision = await ab.choose("checkout", { userId: 7, context: { age: 30 }, default: "old" });
ab.reward(decision, { reward: 2, eventId: "a", occurredAt: new Date() });
// @ts-expect-error: the API has no such field
await ab.choose("checkout", { user: 7 });
console.log(decision.variant, Problem.name);
"""
USE_THE_REST = """
import { OpenFeature as OnServers } from "@openfeature/server-sdk";
import { OpenFeature as InPages } from "@openfeature/web-sdk";
import { WhicharmServerProvider, WhicharmWebProvider } from "whicharm/openfeature";
import { useVariant } from "whicharm/react";
import { FakeClient } from "whicharm/testing";

OnServers.setProvider(new WhicharmServerProvider(new FakeClient()));
InPages.setProvider(new WhicharmWebProvider(new FakeClient(), { experiments: ["checkout"] }));
export const variant: string | undefined = useVariant("checkout", { default: "old" }).variant;
"""
TSC = ("--strict", "--module", "nodenext", "--target", "es2022")


@pytest.fixture
def run(tmp_path):
    return node.client_project(tmp_path)


@pytest.fixture
def script(run, tmp_path):
    def script(code):
        (tmp_path / "script.js").write_text(code)
        return run("node", "script.js")

    return script


def test_it_installs_alone_in_an_empty_project_as_esm_with_types(run, tmp_path_factory):
    empty = tmp_path_factory.mktemp("empty")
    (empty / "package.json").write_text('{"type": "module"}')
    (empty / "use.ts").write_text(USE)
    subprocess.run(["npm", "install", "--offline", "--no-audit", node.PACKED], cwd=empty, check=True)
    assert [each.name for each in (empty / "node_modules").glob("[!.]*") if any(each.iterdir())] == [
        "whicharm"
    ]
    run("tsc", *TSC, empty / "use.ts")
    assert run("node", empty / "use.js") == "new Problem\n"


def test_the_providers_and_the_hook_have_the_types_that_their_libraries_ask_for(run, tmp_path):
    (tmp_path / "rest.ts").write_text(USE_THE_REST)
    assert run("tsc", *TSC, "--noEmit", "--skipLibCheck", "rest.ts") == ""


def test_its_types_are_those_of_the_openapi_document(run):
    generate = ["node", node.CLIENT / "scripts" / "types.js"]
    generated = subprocess.check_output(generate, input=json.dumps(document()), text=True)
    assert generated == (node.CLIENT / "src" / "schema.ts").read_text(), "Run `make types`"


@pytest.mark.parametrize(
    ("modules", "most_bytes"), [(["whicharm"], 4000), (["whicharm", "whicharm/react"], 5000)]
)
def test_it_is_small(run, tmp_path, modules, most_bytes):
    (tmp_path / "all.js").write_text("".join(f'export * from "{each}";' for each in modules))
    bundle = run("esbuild", "all.js", "--bundle", "--minify", "--format=esm", "--external:react")
    assert "class" in bundle
    assert len(gzip.compress(bundle.encode())) <= most_bytes


def test_the_fake_serves_records_and_fails_as_it_is_told(script):
    printed = script("""
        import { FakeClient } from "whicharm/testing";
        const logger = { warn() {}, error() {} };
        const payloads = { x: { a: 1, b: 2 } };
        const fake = new FakeClient({ x: "a" }, { payloads, rivals: { x: "b" }, logger });
        const first = await fake.choose("x", { userId: 7, defer: true });
        fake.expose(first);
        fake.reward(first, { preferred: "b" });
        const reasons = [(await fake.choose("constructor", { default: "old" })).cause];
        fake.down = true;
        for (let tries = 0; tries < 5; tries++) {
          reasons[1] = (await fake.choose("x", { userId: 7, default: "old" })).reason;
        }
        fake.down = false;
        reasons.push((await fake.choose("x", { force: "b" })).reason, (await fake.identify(7, "d")).status);
        console.log(JSON.stringify([first.payload, first.rival_payload, reasons, fake.calls.slice(0, 3)]));
    """)
    assert json.loads(printed) == [
        *(1, 2, ["unknown_experiment", "default", "forced", "linked"]),
        [
            {"name": "choose", "fields": {"experiment": "x", "user_id": 7, "defer": True}},
            {"name": "expose", "fields": {"decision_id": "fake-1"}},
            {"name": "reward", "fields": {"decision_id": "fake-1", "preferred": "b"}},
        ],
    ]


def test_a_wrong_option_is_named_without_the_key(script):
    printed = script("""
        import { Client } from "whicharm";
        const keys = [{ key: undefined }, { key: "se cret" }];
        for (const wrong of [{ url: "localhost:8000" }, ...keys, { chooseMs: 0.5 }, { queueSize: 0 }]) {
          try {
            new Client({ url: "http://127.0.0.1:8000", key: "secret", ...wrong });
          } catch (error) {
            console.log(error.field, error.message);
          }
        }
    """)
    assert [line.split()[0] for line in printed.splitlines()] == [
        "url",
        "key",
        "key",
        "chooseMs",
        "queueSize",
    ]
    assert "cret" not in printed


def test_the_manuals_examples_and_openfeatures_server_sdk(script, tmp_path):
    revenue = {"name": "revenue", "reward_range": [0, 100], "aggregate": "sum"}
    with serve(tmp_path, workers=1) as server:
        for name in ("checkout", "banner", *(f"flag{n}" for n in range(6))):
            server.post(
                "/admin/experiments", {"name": name, "variants": ["old", "new"], "metrics": [revenue]}
            )
        key = f'"{server.keys.client[0]}", chooseMs: 30000, rewardMs: 30000'
        code = "".join(code_blocks("docs/reference/typescript.md", "js"))
        code = code.replace("http://127.0.0.1:8000", server.url)
        printed = script(
            code.replace("process.env.WHICHARM_KEY", key)
            + """
            const now = Date.now;
            Date.now = () => now() - 5000; // A slow clock must not date a reward before its decision.
            const evaluate = (n) => flags.getStringDetails(`flag${n}`, "", { targetingKey: "u7" });
            const six = await Promise.all([0, 1, 2, 3, 4, 5].map(evaluate));
            const wrong = [
              await flags.getStringDetails("absent", "", { targetingKey: "u7" }),
              await flags.getStringDetails("flag0", ""),
              await flags.getNumberDetails("flag0", 0, { targetingKey: "mistyped" }),
            ];
            flags.track("revenue", { targetingKey: "u7" }, { value: 5 });
            flags.track("revenue", { targetingKey: "u7" }, { value: 5 });
            await OpenFeature.close();
            const { cause } = await ab.choose("flag0", { userId: NaN, default: "old" });
            const reasons = six.map((each) => each.reason);
            console.log(JSON.stringify([reasons, wrong.map((each) => each.errorCode), cause]));
            """
        )
        assert json.loads(printed.splitlines()[-1]) == [
            ["SPLIT"] * 6,
            ["FLAG_NOT_FOUND", "TARGETING_KEY_MISSING", "TYPE_MISMATCH"],
            "invalid_field",
        ]

        def earned(name):
            rows = map(json.loads, server.get(f"/admin/experiments/{name}/history?format=jsonl").splitlines())
            return {row["user_id"]: (row["reward"], row["metrics"]["revenue"]["reward"]) for row in rows}

        wait_for(lambda: all(earned(f"flag{n}") == {"u7": (None, 10)} for n in range(6)))
        assert earned("checkout") == {"u42": (1, 59.5), "u43": (None, 20)}
        # The manual's three, the six together, two of the wrong flags, and the wrong id.
        assert server.metrics()['whicharm_requests_total{route="/choose/batch",status="200"}'] == 7
