# The guard's one image: the firewall init container, the resolver, the gateway and verification.
# It holds no policy and none of our code. Each pod mounts those, so the image changes only for security updates.
# /opt/verify has the libraries of a scheduled `netpolicy verify`. Nothing else that runs here loads them.
ARG BASE=debian:trixie-slim
FROM ${BASE}
ARG PIP_INDEX_URL
RUN apt-get update \
 && apt-get upgrade --yes \
 && apt-get install --yes --no-install-recommends ca-certificates haproxy nftables python3-dnspython unbound \
      python3-pip-whl \
 && python3 "$(ls /usr/share/python-wheels/pip-*.whl)/pip" install --target /opt/verify \
      --only-binary :all: --no-compile --no-cache-dir "idna>=3.7" "kubernetes>=37,<38" "pydantic>=2.11,<3" "PyYAML>=6" \
 && apt-get purge --yes python3-pip-whl \
 && rm -rf /opt/verify/kubernetes/aio /opt/verify/aiohttp* /var/lib/apt/lists/*
USER 65532:65532
