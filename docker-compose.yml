# A server and two workers that train CartPole, then exit. docs/cluster.md shows how to change the task.
x-node: &node
  image: hogwild
  init: true
  restart: on-failure:5
  # They talk through a socket and shared memory on the arena volume, so there is no port, and no secret to keep.
  network_mode: none
  environment:
    HOGWILD_ADDRESS: ipc:///arena/socket
    HOGWILD_SHM_DIR: /arena
    OMP_NUM_THREADS: "1"

services:
  server:
    <<: *node
    build:
      context: .
      args:
        EXTRAS: ${HOGWILD_EXTRAS:-}
    command: hogwild serve --bind ipc:///arena/socket --dir /data --until-stopped --metrics 9100
    volumes: [arena:/arena, data:/data]
    stop_grace_period: 2m  # for the last checkpoint
    healthcheck:
      # With no proxy, since Compose passes the host's proxy variables in.
      test: [CMD, python, -I, -S, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9100/health')"]
      interval: 2s
      timeout: 6s
      start_period: 2m

  worker:
    <<: *node
    pull_policy: never  # the server's build makes the image
    command: ${HOGWILD_COMMAND:-hogwild a3c --workers 1 --env ${HOGWILD_ENV:-CartPole-v1} ${HOGWILD_FLAGS:-}}
    volumes: [arena:/arena, "${HOGWILD_SCRIPTS:-./examples}:/scripts:ro"]
    deploy:
      replicas: 2
    depends_on:
      server:
        condition: service_healthy

volumes:
  data:
  # Outlives a restart of the server for as long as any worker has it mounted.
  arena:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=${HOGWILD_ARENA_SIZE:-2g},uid=1000,mode=0700
