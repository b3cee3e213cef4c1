# Add profiles and rules here: docs/configuration.md.
version: 1
upstream: ${ESFUSION_UPSTREAM}
limits: # these fit mem_limit in proxy.yaml
  search_bytes: 8388608 # 8 MiB
  buffered_bytes: 33554432 # 32 MiB
timeouts:
  drain: 30
