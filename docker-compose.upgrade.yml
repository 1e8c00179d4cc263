# Copies the database in an existing volume from Postgres 15 to 18. See docs/hosting.md.
# The files of 15 stay in the volume, and 18 sees the copy only once it is complete.

services:
  # Its name is the same as in docker-compose.yml, so that two servers never open the volume.
  postgres:
    image: postgres:15
    user: postgres
    # The image's own entry point would create an empty database in a wrong or new volume.
    entrypoint: ["postgres"]
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "motionboard"]
      interval: 2s
      retries: 60

  upgrade:
    image: postgres:18
    user: postgres
    environment:
      PGUSER: motionboard
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
      SOURCE_URL: postgresql://postgres/motionboard
    volumes:
      - postgres:/var/lib/postgresql
    depends_on:
      postgres:
        condition: service_healthy
    entrypoint:
      - bash
      - -euo
      - pipefail
      - -c
      - |
        if [ -s "$$PGDATA/PG_VERSION" ]; then
          echo "$$PGDATA already holds a database, so nothing was copied." >&2
          exit 1
        fi
        staging="$$PGDATA.partial"
        rm -rf "$$staging"
        initdb -D "$$staging" -U "$$PGUSER" --pwfile=<(printenv PGPASSWORD) --auth-host=scram-sha-256
        echo "host all all all scram-sha-256" >> "$$staging/pg_hba.conf"
        export PGHOST="$$(mktemp -d)"
        pg_ctl -D "$$staging" -o "-h '' -k $$PGHOST" --wait start
        trap 'pg_ctl -D "$$staging" --wait stop' ERR
        createdb motionboard
        pg_dump "$$SOURCE_URL" | psql -q -o /dev/null -v ON_ERROR_STOP=1 motionboard
        psql -q -c ANALYZE motionboard
        pg_ctl -D "$$staging" --wait stop
        mv -T "$$staging" "$$PGDATA"
        echo "The database is copied."

volumes:
  postgres:
