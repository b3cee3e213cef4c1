"""What differs between Elasticsearch and OpenSearch and their versions, and how to find it out."""
