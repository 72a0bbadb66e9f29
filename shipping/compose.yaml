# Set POSTGRES_PASSWORD (letters and digits), TRIMTAB_API_KEY and TRIMTAB_GATEWAY_KEY, then:
#   docker compose -f shipping/compose.yaml up --build
name: trimtab

x-trimtab: &trimtab
  build: ..
  image: trimtab
  init: true
  restart: unless-stopped

x-keys: &keys
  TRIMTAB_API_KEY: ${TRIMTAB_API_KEY:?set it to a secret}
  TRIMTAB_GATEWAY_KEY: ${TRIMTAB_GATEWAY_KEY:?set it to a secret}

x-stores: &stores
  TRIMTAB_DATABASE_URL: postgresql://trimtab:${POSTGRES_PASSWORD:?set it to a secret}@postgres/trimtab
  TRIMTAB_BROKER_URL: redis://redis/0
  HF_TOKEN:

services:
  api:
    <<: *trimtab
    command: [serve, --host, 0.0.0.0, --no-worker, --no-gateway]
    environment:
      <<: [*keys, *stores]
      TRIMTAB_WEBHOOK_SECRET:
      TRIMTAB_ALLOWED_URLS:
      TRIMTAB_ALLOWED_FLAGS:
    ports: ["127.0.0.1:8700:8700"]
    volumes: [api:/data]
    depends_on: &after-stores
      postgres: {condition: service_healthy}
      redis: {condition: service_started}

  gateway:
    <<: *trimtab
    command: [gateway, --host, 0.0.0.0]
    environment:
      <<: *keys
      TRIMTAB_URL: http://api:8700
    ports: ["127.0.0.1:8701:8701"]
    volumes: [gateway:/data]

  worker:
    <<: *trimtab
    command: [worker]
    environment:
      <<: *stores
      TRIMTAB_GATEWAY_KEY: ${TRIMTAB_GATEWAY_KEY:?set it to a secret}
      TRIMTAB_ADVERTISE_HOST: worker
      TRIMTAB_PRICE_PER_HOUR:
    volumes: [worker:/data, cache:/cache]
    stop_grace_period: 30s
    depends_on: *after-stores

  redis:
    image: redis:8
    command: [redis-server, --save, ""]
    restart: unless-stopped

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: trimtab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a secret}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, trimtab]
      interval: 2s
      retries: 30
    volumes: [postgres:/var/lib/postgresql]
    restart: unless-stopped

volumes: {api: {}, gateway: {}, worker: {}, cache: {}, postgres: {}}
