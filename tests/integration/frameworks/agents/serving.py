"""Runs a recipe of the manual as it is written, beside other apps, behind authentication."""

from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

from tests.lab.manual import blocks


class NamedInAHeader(AuthenticationBackend):
    async def authenticate(self, connection):
        if name := connection.headers.get("x-user"):
            return AuthCredentials(), SimpleUser(name)
        return None


def authenticated(app):
    return AuthenticationMiddleware(app, NamedInAHeader())


def recipe(word, **names):
    """The names that the one recipe with this word leaves behind."""
    [source] = [block for block in blocks("docs/frameworks.md", "python") if word in block]
    exec(source, names)
    return names
