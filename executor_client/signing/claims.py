"""What a token says, for the signer and the verifier alike.

The receiver is named by a hash of its whole URL. The path and query tell the tenants of one host apart, and either may
hold a secret. There is an `aud` only if the signer was given one: a2a-samples' receivers name no audience, and PyJWT
then refuses a token that has one.
"""

from hashlib import sha256

from pydantic import BaseModel, ConfigDict, Field

from netpolicy.core.verdict import parse_url


class Claims(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, validate_by_name=True, serialize_by_alias=True)

    iss: str
    iat: int
    exp: int
    jti: str
    task_id: str = Field(alias="taskId")
    delivery_id: str = Field(alias="deliveryId")
    sequence: int
    request_url_sha256: str
    request_body_sha256: str


def url_digest(text: str) -> str:
    """Of the URL as a request shows it, in its Host header and its first line. Raises CallbackRejected."""
    url = parse_url(text)
    return sha256(f"https://{url.authority}{url.target}".encode()).hexdigest()


def body_digest(body: bytes) -> str:
    return sha256(body).hexdigest()
