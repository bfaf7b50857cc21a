# Deployments for a team's own workers, which need nightrec installed and the config readable.
#   NIGHTREC_CONFIG=/etc/nightrec/shop.toml NIGHTREC_POOL=my-pool \
#     prefect deploy --prefect-file deployments/prefect.yaml --all
# Set the cron lines and time zones here: [schedule] in the config is read by `nightrec serve`.
# Runs of one flow exclude each other through a lease in the store, so set no concurrency limit.
name: nightrec
pull: []

definitions:
  common: &common
    parameters:
      config: "{{ $NIGHTREC_CONFIG }}"
    work_pool:
      name: "{{ $NIGHTREC_POOL }}"

deployments:
  - <<: *common
    name: nightly
    description: Ingest, train, evaluate and publish.
    entrypoint: nightrec.flows.nightly.nightly
    schedules:
      - cron: "0 4 * * *"
        timezone: UTC
  - <<: *common
    name: tune
    description: Search for better settings, which later nights use.
    entrypoint: nightrec.flows.tune.tune
  - <<: *common
    name: backfill
    description: Build a release for each date of a range.
    entrypoint: nightrec.flows.backfill.backfill
  - <<: *common
    name: rollback
    description: Make an earlier release live and pin it, or lift the pin.
    entrypoint: nightrec.flows.rollback.rollback
  - <<: *common
    name: refilter
    description: Apply today's tables and rules to the live release, without training.
    entrypoint: nightrec.flows.refilter.refilter
