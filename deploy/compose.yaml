# The passwords, keys and other settings come from deploy/.env: see docs/operations/deploying.md.
name: whicharm

services:
  whicharm:
    build: ..
    environment:
      WHICHARM_REDIS_URL: redis://:${REDIS_PASSWORD:?make one with openssl rand -hex 24}@redis:6379/0
      WHICHARM_DATABASE_URL: postgresql://whicharm:${POSTGRES_PASSWORD:?make one with openssl rand -hex 24}@postgres/whicharm
      WHICHARM_ADMIN_KEYS: ${WHICHARM_ADMIN_KEYS:?make one with openssl rand -hex 24}
      WHICHARM_VIEWER_KEYS: ${WHICHARM_VIEWER_KEYS:-}
      WHICHARM_CLIENT_KEYS: ${WHICHARM_CLIENT_KEYS:-}
      WHICHARM_PUBLIC_KEYS: ${WHICHARM_PUBLIC_KEYS:-}
      WHICHARM_CORS_ORIGINS: ${WHICHARM_CORS_ORIGINS:-}
      WHICHARM_PUBLIC_RATE_LIMIT: ${WHICHARM_PUBLIC_RATE_LIMIT:-}
      WHICHARM_TRUSTED_PROXIES: ${WHICHARM_TRUSTED_PROXIES:-}
      WHICHARM_IDLE_SECONDS: ${WHICHARM_IDLE_SECONDS:-}
      WHICHARM_RETAIN_DAYS: ${WHICHARM_RETAIN_DAYS:-}
      WHICHARM_WEBHOOK_URLS: ${WHICHARM_WEBHOOK_URLS:-}
      WHICHARM_WEBHOOK_SECRET: ${WHICHARM_WEBHOOK_SECRET:-}
      WHICHARM_WORKERS: ${WHICHARM_WORKERS:-}
    # Plain HTTP, so only for a proxy on this machine.
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      redis: {condition: service_healthy}
      postgres: {condition: service_healthy}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 90s
    restart: unless-stopped

  redis:
    image: redis:7.4
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --lazyfree-lazy-expire
      - "yes"
      - --save
      - ""
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: whicharm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the first start runs a temporary server on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=whicharm]
      interval: 2s
      start_period: 5m
    restart: unless-stopped

volumes:
  redis:
  postgres:
