apiVersion: v2
name: shop
version: 1.0.0
description: An agent as people deploy one. It knows nothing of the guard.
