"""The version that a deployment records. It changes whenever what is rendered does."""

VERSION = "0.2.0"
UNRECORDED_VERSION = "0.1.0"  # the one that recorded none
