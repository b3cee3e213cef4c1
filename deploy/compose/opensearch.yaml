# One OpenSearch node behind the proxy, for development. The user is `admin`.
name: esfusion-opensearch

services:
  esfusion:
    extends: {file: proxy.yaml, service: esfusion}
    environment:
      ESFUSION_UPSTREAM: http://opensearch:9200
    depends_on:
      opensearch: {condition: service_healthy}

  keeper:
    extends: {file: proxy.yaml, service: keeper}
    environment:
      ESFUSION_UPSTREAM: http://opensearch:9200
      ESFUSION_USER: admin
      ESFUSION_PASSWORD: ${ENGINE_PASSWORD:-}
    depends_on:
      opensearch: {condition: service_healthy}

  opensearch:
    image: opensearchproject/opensearch:2.19.1
    # The image has demo users such as `readall`, whose passwords are public. This keeps only `admin`.
    entrypoint:
      - bash
      - -ec
      - |
        sed -i -E '/^(_meta|admin):/,/^$$/!d' config/opensearch-security/internal_users.yml
        exec ./opensearch-docker-entrypoint.sh opensearch
    environment:
      OPENSEARCH_INITIAL_ADMIN_PASSWORD: ${ENGINE_PASSWORD:?choose a strong password for the user admin}
      OPENSEARCH_JAVA_OPTS: -Xms1g -Xmx1g
      discovery.type: single-node
      plugins.security.ssl.http.enabled: "false" # its port is not published
      transport.host: 127.0.0.1 # the demo certificates, whose keys are public, guard that port
    volumes:
      - data:/usr/share/opensearch/data
    healthcheck:
      test:
        - CMD-SHELL
        - curl -fsS -u "admin:$$OPENSEARCH_INITIAL_ADMIN_PASSWORD" "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow&timeout=3s"
      interval: 10s
      timeout: 5s
      start_period: 3m

volumes:
  data:
