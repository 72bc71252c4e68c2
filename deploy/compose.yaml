# DATA=/folder/with/your/data docker compose -f deploy/compose.yaml run --build --rm job
# The folder must be writable by user 10001.
x-bigfkc: &bigfkc
  image: bigfkc:0.3.0
  init: true
  volumes:
    - ${DATA:?set DATA to the folder of inputs and results}:/data
    - ./job.toml:/etc/bigfkc/job.toml:ro

services:
  # A scheduler runs any code that reaches it, so no port is published.
  scheduler:
    <<: *bigfkc
    build: {context: .., dockerfile: deploy/Dockerfile}
    entrypoint: [dask, scheduler]
    command: [--port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]

  worker:
    <<: *bigfkc
    entrypoint: [dask, worker]
    command: ["tcp://scheduler:8786", --nthreads, "2", --memory-limit, 3GiB, --no-dashboard]
    depends_on: [scheduler]
    restart: on-failure
    deploy:
      replicas: 2
      resources: {limits: {memory: 3g}}

  job:
    <<: *bigfkc
    entrypoint: [bigfkc]
    command: [run, /etc/bigfkc/job.toml]
    environment:
      DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
    depends_on: [worker]
    profiles: [job]
