# Two replicas on one S3 server, each published on loopback only. See docs/remote.md.
name: packwell-remote

x-replica: &replica
  build: ..
  image: packwell
  environment:
    PACKWELL_REMOTE: s3://models/packwell
    PACKWELL_ADMIN_TOKEN: ${PACKWELL_ADMIN_TOKEN:?choose a secret; it guards every change}
    PACKWELL_TOKEN: # Passed on, if it is set.
    AWS_ENDPOINT_URL: http://s3:9000
    AWS_ACCESS_KEY_ID: packwell
    AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?choose a secret of 8 characters or more}
  volumes: ["/var/lib/packwell"] # Only a cache, so each replica has an unnamed volume.
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 35s # Requests have 30 s to finish.
  restart: unless-stopped
  depends_on:
    s3: {condition: service_healthy}

services:
  first:
    <<: *replica
    ports: ["127.0.0.1:8080:8080"]

  second:
    <<: *replica
    ports: ["127.0.0.1:8090:8080"]

  s3:
    image: minio/minio:RELEASE.2025-09-07T16-13-09Z
    entrypoint: [sh, -c, "mkdir -p /data/models && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: packwell
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?choose a secret of 8 characters or more}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes: ["s3:/data"]
    healthcheck: {test: [CMD, mc, ready, local], interval: 2s, retries: 30}
    restart: unless-stopped

volumes:
  s3:
