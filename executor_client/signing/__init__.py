"""Signed callbacks: a signer for the agent, and a verifier for its receivers."""

from netpolicy.extras import needs_extra

with needs_extra("signing"):
    from executor_client.signing.errors import Rejected, SigningMisconfigured
    from executor_client.signing.jwt_signer import JwtSigner
    from executor_client.signing.verifier import Delivery, Verifier

__all__ = ["Delivery", "JwtSigner", "Rejected", "SigningMisconfigured", "Verifier"]
