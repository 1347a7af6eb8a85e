# Deployments for a work pool. From the project's root:
#   prefect work-pool create --type process mahalpipe
#   prefect deploy --all --prefect-file flows/prefect.yaml
#   prefect worker start --pool mahalpipe
# The workers need mahalpipe, and the project's root at the same path.
name: mahalpipe

# A worker starts each run in an empty folder. This sends it to the one that was deployed from.
build:
  - prefect.deployments.steps.run_shell_script: {id: root, script: pwd, stream_output: false}
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ root.stdout }}"

definitions:
  common: &common
    work_pool: {name: mahalpipe}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}

deployments:
  - <<: *common
    name: diamonds
    entrypoint: mahalpipe.flows.jobs.run_job
    parameters: {job: configs/diamonds.yaml}

  - <<: *common
    name: nightly
    entrypoint: flows/nightly_monitoring.py:nightly_monitoring
    parameters: {job: configs/pumps.yaml}
    schedules: [{cron: "0 2 * * *", timezone: UTC}]

  - <<: *common
    name: weekly
    entrypoint: flows/retraining.py:retraining
    parameters: {job: configs/cancer_holdout.yaml, promoted: out/promoted/cancer.json}
    schedules: [{cron: "0 3 * * 0", timezone: UTC}]
