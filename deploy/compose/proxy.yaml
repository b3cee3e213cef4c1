# The proxy and the keeper, which elasticsearch.yaml and opensearch.yaml extend. The proxy's health check is the image's.
services:
  esfusion:
    build: &build
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: ${ESFUSION_EXTRAS:-}
    command: [--config, /etc/esfusion/config.yaml]
    ports:
      - 127.0.0.1:9201:9201
    volumes:
      # The folder, since a mounted file stays as it was when an editor replaces it.
      - ./config:/etc/esfusion:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 1g
    stop_grace_period: 35s # more than timeouts.drain

  keeper:
    profiles: [keeper] # it needs a rule with `text_fields`
    build: *build
    entrypoint: [esfusion, embed, --config, /etc/esfusion/config.yaml, --follow]
    healthcheck: {disable: true}
    restart: unless-stopped
    volumes:
      - ./config:/etc/esfusion:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 1g
