# One Elasticsearch node behind the proxy, for development. The user is `elastic`.
name: esfusion-elasticsearch

services:
  esfusion:
    extends: {file: proxy.yaml, service: esfusion}
    environment:
      ESFUSION_UPSTREAM: http://elasticsearch:9200
    depends_on:
      elasticsearch: {condition: service_healthy}

  keeper:
    extends: {file: proxy.yaml, service: keeper}
    environment:
      ESFUSION_UPSTREAM: http://elasticsearch:9200
      ESFUSION_USER: elastic
      ESFUSION_PASSWORD: ${ENGINE_PASSWORD:-}
    depends_on:
      elasticsearch: {condition: service_healthy}

  elasticsearch:
    image: elasticsearch:8.19.21
    environment:
      ELASTIC_PASSWORD: ${ENGINE_PASSWORD:?choose a password for the user elastic}
      ES_JAVA_OPTS: -Xms1g -Xmx1g
      discovery.type: single-node
      xpack.security.enabled: "true"
      xpack.security.http.ssl.enabled: "false" # its port is not published
    volumes:
      - data:/usr/share/elasticsearch/data
    healthcheck:
      test:
        - CMD-SHELL
        - curl -fsS -u "elastic:$$ELASTIC_PASSWORD" "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow&timeout=3s"
      interval: 10s
      timeout: 5s
      start_period: 3m

volumes:
  data:
