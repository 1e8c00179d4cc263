# echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > .env && docker compose up -d --build
# Every setting in .env reaches the site. See docs/hosting.md and docs/operating.md.

x-app: &app
  build: .
  restart: unless-stopped
  init: true
  # Longer than the web server and the workers take to finish what they have begun.
  stop_grace_period: 40s
  env_file: .env
  environment:
    MOTIONBOARD_HOME: /data
    MOTIONBOARD_DATABASE_URL: postgresql://motionboard@postgres:5432/motionboard
    # Apart from the URL, so that no character in it needs escaping.
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    MOTIONBOARD_BROKER_URL: redis://redis:6379/0
    # A proxy on the host arrives from this network's gateway, and one in a container from within.
    FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-172.29.83.0/24}
  volumes:
    - home:/data
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

x-check: &check
  interval: 10s
  timeout: 5s
  retries: 5
  start_period: 20s

x-worker-check: &worker-check
  <<: *check
  test: ["CMD-SHELL", "find /tmp/alive -mmin -1 | grep -q ."]

services:
  web:
    <<: *app
    command:
      ["motionboard", "serve", "--host", "0.0.0.0", "--port", "8000",
       "--processes", "${MOTIONBOARD_PROCESSES:-1}"]
    ports:
      - "${MOTIONBOARD_LISTEN:-127.0.0.1:8000}:8000"
    volumes:
      - home:/data
      - ${MOTIONBOARD_DATASETS:-./datasets}:/datasets:ro
    healthcheck:
      <<: *check
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/healthz")

  worker:
    <<: *app
    command: ["motionboard", "worker", "--device", "cpu", "--alive-file", "/tmp/alive"]
    healthcheck: *worker-check

  gpu-worker:
    <<: *app
    profiles: ["gpu"]
    command:
      ["motionboard", "worker", "--queue", "infer", "--queue", "train", "--all-gpus",
       "--alive-file", "/tmp/alive"]
    healthcheck: *worker-check
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: ["gpu"]

  postgres:
    image: postgres:18
    # A busy web process holds up to 40.
    command: ["postgres", "-c", "max_connections=300"]
    restart: unless-stopped
    environment:
      POSTGRES_USER: motionboard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes:
      # The image refuses to start on the files of an older version: see docker-compose.upgrade.yml.
      - postgres:/var/lib/postgresql
    healthcheck:
      <<: *check
      # Over TCP, which the image's temporary set-up server does not listen on.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "motionboard"]

  redis:
    image: redis:8
    restart: unless-stopped
    # It holds only wake-ups, so there is nothing to save.
    command: ["redis-server", "--save", ""]
    healthcheck:
      <<: *check
      test: ["CMD", "redis-cli", "ping"]

networks:
  default:
    ipam:
      config:
        - subnet: ${MOTIONBOARD_SUBNET:-172.29.83.0/24}

volumes:
  home:
  postgres:
