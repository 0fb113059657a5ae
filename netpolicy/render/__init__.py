"""Pure functions from the policy to configuration.

Invariant: of an operator's text, only addresses, ports and canonical names reach a config as syntax.
"""
