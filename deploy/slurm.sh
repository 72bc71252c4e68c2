#!/usr/bin/env bash
# sbatch deploy/slurm.sh JOB.toml, with bigfkc's environment active. One Dask worker runs in each task.
#SBATCH --job-name=bigfkc
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail

job=${1:?name a job file}
private=$(mktemp -d "$PWD/.bigfkc-dask.XXXXXX") # must be on storage that every node sees
# The cluster holds nothing worth saving, and a worker that is still connecting may outlast a TERM.
trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait; rm -rf "$private"' EXIT

# Other users share the network, so the cluster admits only holders of this job's own key.
openssl req -x509 -newkey rsa:2048 -nodes -days 7 -subj /CN=bigfkc \
    -keyout "$private/key.pem" -out "$private/cert.pem" 2>/dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=true
export DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$private/cert.pem
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$private/cert.pem"
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$private/key.pem"
done

common=(--protocol tls --scheduler-file "$private/scheduler.json" --no-dashboard --dashboard-address 127.0.0.1:0)
dask scheduler --host "${SCHEDULER_HOST:-$(hostname)}" --port 0 "${common[@]}" &
# Some versions of srun do not take --cpus-per-task from the job.
srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK" dask worker --nthreads "$SLURM_CPUS_PER_TASK" --memory-limit 4GiB "${common[@]}" &

# USR1 warns of the time limit. TERM comes from scancel, or from a preemption, which Slurm requeues itself.
cancelled=0
trap 'kill -TERM $! || true' USR1
trap 'cancelled=1; kill -TERM $! || true' TERM
DASK_SCHEDULER_ADDRESS=$private/scheduler.json bigfkc run "$job" &
driver=$!
status=0
wait "$driver" || status=$?
if ((status > 128)); then # the trap cut the wait short
    status=0
    wait "$driver" || status=$?
fi

if ((status == 75 && !cancelled && ${SLURM_RESTART_COUNT:-0} < 8)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
