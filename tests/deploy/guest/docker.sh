# shellcheck shell=bash
# No registry is in reach, so one bootstrapped system stands in for the three base images.
systemctl start docker
docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' /share/base.tar debian:12
docker tag debian:12 mambaorg/micromamba:2
docker tag debian:12 python:3.12-slim-bookworm
DOCKER_BUILDKIT=1 docker build --progress=plain --file /share/context/deploy/Dockerfile \
  --build-arg PACKAGES=numpy --tag hvd /share/context
docker save hvd >/share/image.tar

run=(docker run --rm --env HVD_SILENCE_TIMEOUT_SECONDS --volume /share/rank.py:/rank.py:ro)
"${run[@]}" hvd hvdrun -np 2 python /rank.py

docker network create training
for rank in 0 1; do
  "${run[@]}" --network training --name rank$rank --env HOROVOD_RANK=$rank --env HOROVOD_SIZE=2 \
    --env HOROVOD_GLOO_RENDEZVOUS_ADDR=rank0 --env HOROVOD_GLOO_RENDEZVOUS_PORT=7447 \
    --env HVD_JOB_TOKEN=secret hvd python /rank.py &
done
wait -n
wait -n
