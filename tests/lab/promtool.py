"""Prometheus' own checker of metrics and alert rules."""

from tests.lab import tools
from tests.lab.cache import run


def install():
    return tools.debian("prometheus") / "usr/bin/promtool"


def promtool(*arguments, **options):
    return run(install(), *arguments, **options)
