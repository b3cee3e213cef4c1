# Start the proxy with: esfusion serve --config config.yaml
# Every key is optional, and docs/configuration.md lists them all.
# ${NAME} and ${NAME:-default} take a value from the environment.
version: 1

# The cluster's URL, or its nodes' URLs with commas between them. The other commands use it too.
# The proxy passes each caller's own credentials on to the cluster.
upstream: ${ESFUSION_UPSTREAM:-http://127.0.0.1:9200}

# For an https cluster with a CA of its own:
# upstream_tls: {ca: ca.pem}

# Where the proxy listens. Point your application here.
listen: ${ESFUSION_LISTEN:-127.0.0.1:9201}

# In an emergency, set this to true and send SIGHUP: nothing is fused until you set it back.
forward_only: false

# A profile is a named set of fusion settings. auto, compat, native, lexical, rrf, combsum and combmnz are built in.
# A request chooses one with "fusion": "mostly-semantic".
profiles:
  mostly-semantic:
    method: combsum
    normalize: minmax
    weights: [0.3, 0.7] # one for each leg: the lexical leg, then the kNN leg

# To make plain text searches hybrid, uncomment this embedder and the second rule below.
# Then give the documents their vectors with: esfusion embed --config config.yaml
# embedders:
#   minilm: {model: Xenova/all-MiniLM-L6-v2}

# A rule says what applies to the indices or aliases that it matches. A search gets the first rule that matches.
rules:
  - index: articles-*
    profile: mostly-semantic # for a search that chooses no profile
#  - index: products
#    text_fields: [title, text] # by the names that your queries use
#    embedder: minilm
#    embed_writes: true
