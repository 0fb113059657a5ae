# Helm 4 takes a post-renderer only as a plugin. This one runs the netpolicy command on your PATH.
apiVersion: v1
type: postrenderer/v1
name: netpolicy
version: 1.0.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: netpolicy
