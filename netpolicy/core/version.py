"""The version that a deployment records. It changes whenever what is rendered does."""

VERSION = "0.3.0"
