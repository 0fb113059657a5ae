"""Runs a recipe of the manual as it is written, beside other apps, behind authentication."""

from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

from tests.lab.manual import block


class NamedInAHeader(AuthenticationBackend):
    async def authenticate(self, connection):
        if name := connection.headers.get("x-user"):
            return AuthCredentials(), SimpleUser(name)
        return None


def authenticated(app):
    return AuthenticationMiddleware(app, NamedInAHeader())


def recipe(heading, **names):
    """The names that the recipe under this heading leaves behind."""
    source = block(f"docs/frameworks.md#{heading}", "python")
    exec(source, names)
    return names
