# esfusion serve --config config.yaml
# Every key is optional. ${NAME} and ${NAME:-default} take a value from the environment.
version: 1

# The cluster, or its nodes with commas between them. The other commands use it too.
# The proxy sends it each caller's own credentials.
upstream: ${ESFUSION_UPSTREAM:-http://127.0.0.1:9200}

# For an https cluster with a CA of its own:
# upstream_tls: {ca: ca.pem}

listen: ${ESFUSION_LISTEN:-127.0.0.1:9201}

# In an emergency, set this to true and send SIGHUP: nothing is fused until you set it back.
forward_only: false

# Ways to fuse, beside the built-in auto, compat, native, rrf, combsum and combmnz.
# A request picks one with "fusion": "mostly-semantic".
profiles:
  mostly-semantic:
    method: combsum
    normalize: minmax
    weights: [0.3, 0.7] # one for each leg: query, then knn

# With an embedder, a plain text search gains a kNN leg. Add these keys to a rule:
#   text_fields: [title, text]
#   vector_field: embedding
#   embedder: minilm
# embedders:
#   minilm: {model: Xenova/all-MiniLM-L6-v2}

# The profile for a search that picks none. The first rule that matches wins.
rules:
  - index: articles-*
    profile: mostly-semantic
