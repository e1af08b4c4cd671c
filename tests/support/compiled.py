"""Lets the tests' many short-lived services compile each SQL statement, template and route only once."""

from jinja2 import MemcachedBytecodeCache
from sqlalchemy import event
from werkzeug.routing import Rule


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


def share_compiled_routes():
    """Werkzeug generates two functions for each route, which depend only on its text and defaults."""
    builders, compile_builder = {}, Rule._compile_builder

    def compile_once(rule, append_unknown=True):
        if (key := (rule.rule, repr(rule.defaults), append_unknown)) not in builders:
            builders[key] = compile_builder(rule, append_unknown)
        return builders[key]

    Rule._compile_builder = compile_once


def share_compiled_templates(flask):
    flask.jinja_env.bytecode_cache = _templates
