"""Lets the tests' many short-lived services compile each SQL statement and template once between them."""

from jinja2 import MemcachedBytecodeCache
from sqlalchemy import event


class _ByKindOfDatabase(dict):
    """SQLAlchemy's keys start with the dialect, of which each engine has its own."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


class _Memory(dict):
    set = dict.__setitem__


_statements, _templates = _ByKindOfDatabase(), MemcachedBytecodeCache(_Memory())


def share_compiled_statements(engine):
    event.listen(engine, "engine_connect", lambda each: each.execution_options(compiled_cache=_statements))


def share_compiled_templates(flask):
    flask.jinja_env.bytecode_cache = _templates
