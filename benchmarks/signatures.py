"""What signing adds to a delivery, by the kind of key."""

from functools import partial
from statistics import median

from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from benchmarks import contenders
from benchmarks.stage import perform
from benchmarks.throughput import ONE_HOST, WAVE, burst
from executor_client.signing import JwtSigner

ROUNDS = 7


def signatures(policy):
    keys = {
        "P-256": ec.generate_private_key(ec.SECP256R1()),
        "Ed25519": ed25519.Ed25519PrivateKey.generate(),
        "RSA 2048": rsa.generate_private_key(65537, 2048),
        "RSA 4096": rsa.generate_private_key(65537, 4096),
    }
    signers = {"none": None}
    for name, key in keys.items():
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        signers[name] = JwtSigner(pem, issuer="https://agent.example/")
    makers = [partial(contenders.guard, signer=signer) for signer in signers.values()]
    rounds = [[perform(burst, make, ONE_HOST, 2 * WAVE)[1] for make in makers] for _ in range(ROUNDS)]
    print(f"\nA burst to one host, signed\n{'key':12}{'CPU, us':>9}{'x unsigned':>12}")
    for place, name in enumerate(signers):
        cpu, ratio = median(each[place] for each in rounds), median(each[place] / each[0] for each in rounds)
        print(f"{name:12}{cpu * 1e6:9.0f}{ratio:12.2f}")
