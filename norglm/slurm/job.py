"""A run as a Slurm job that saves before its time limit and requeues itself."""

import shlex
from pathlib import Path

from norglm.config.serialization import dump_recipe
from norglm.errors import UserError
from norglm.io import files
from norglm.run.config import RunRecipe
from norglm.run.stop_controller import EXIT_OUT_OF_TIME, EXIT_STOP_REQUESTED
from norglm.slurm import client
from norglm.slurm.config import ClusterConfig

# How long srun waits for the other ranks after one has exited. Rank 0 may still be uploading to wandb.
_STRAGGLER_TIMEOUT_SECONDS = 180


def get_job_name(recipe: RunRecipe) -> str:
    """Return a job name that is unique to the run directory."""
    run_directory = Path(recipe.out).resolve()
    return f"norglm-{client.sanitize_job_name(run_directory.name)}-{files.hash_values(str(run_directory))[:6]}"


def build_job_script(recipe: RunRecipe, site: ClusterConfig) -> str:
    """Return the batch script. It embeds the resolved recipe, so later edits to recipe files have no effect."""
    if 0 < site.gpus_per_node < site.local_world_size:
        raise UserError(
            f"processes_per_node is {site.local_world_size}, but gpus_per_node is {site.gpus_per_node}. "
            "Each process needs its own GPU."
        )
    recipe.check_world_size(site.world_size)
    recipe = recipe.model_copy(update={"energy": site.apply_energy_defaults(recipe.energy)})
    return client.format_script(_build_sbatch_options(recipe, site), site, _format_script_body(recipe, site))


def submit_job(recipe: RunRecipe, job_script: str) -> str:
    """Submit `job_script` unless the run already has a job in the queue, and return the job id."""
    client.validate_script(job_script)
    job_name = get_job_name(recipe)
    if client.is_queued(job_name):
        raise UserError(f"A job named {job_name} is already queued for {recipe.out}. Cancel it first.")
    (Path(recipe.out) / "slurm").mkdir(parents=True, exist_ok=True)
    return client.submit_script(job_script)


def _build_sbatch_options(recipe: RunRecipe, site: ClusterConfig) -> dict[str, object]:
    gpu_request = f"{site.gpu_type}:{site.gpus_per_node}" if site.gpu_type else site.gpus_per_node
    options = {
        "job-name": get_job_name(recipe),
        "nodes": site.nodes,
        "ntasks-per-node": site.local_world_size,
        "cpus-per-task": site.cores_per_process,
        "gpus-per-node": gpu_request if site.gpus_per_node else None,
        "mem": site.memory,
        "chdir": Path.cwd(),
        "output": client.format_log_pattern(Path(recipe.out).absolute() / "slurm", "%j.log"),
        "open-mode": "append",
    }
    return {name: value for name, value in options.items() if value is not None} | {"requeue": None}


def _format_script_body(recipe: RunRecipe, site: ClusterConfig) -> str:
    srun_options = [f"--cpus-per-task={site.cores_per_process}", f"--cpu-bind={site.cpu_bind}"]
    if "gpus-per-task" in site.options and "gpu-bind" not in site.options:
        srun_options.append("--gpu-bind=none")  # Slurm would hide the other GPUs, which disables peer-to-peer copies.
    return f"""\
run_directory={shlex.quote(str(Path(recipe.out).absolute()))}
recipe=$run_directory/slurm/$SLURM_JOB_ID.yaml
mkdir -p "$run_directory/slurm"
printf %s {shlex.quote(dump_recipe(recipe))} > "$recipe" || exit

export MASTER_ADDR={"$(hostname)" if site.nodes > 1 else "127.0.0.1"} MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE={site.world_size} LOCAL_WORLD_SIZE={site.local_world_size}
export OMP_NUM_THREADS={site.cores_per_process}
{client.format_setup(site)}

retry_command() {{ for _ in 1 2 3 4 5; do "$@" && return; sleep 10; done; false; }}  # A busy controller times out.
list_saved_state() {{ ls -sd "$run_directory"/{{.,*}}/{{checkpoints/*,*.partial,*/*.partial}} 2>/dev/null; }}
initial_state=$(list_saved_state)
has_saved() {{ [ "$(list_saved_state)" != "$initial_state" ]; }}

# The run saves and stops shortly before this time. If it does not, a timer requeues the job.
end_time=${{SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s retry_command squeue -h --job "$SLURM_JOB_ID" --format %e)}}
export SLURM_JOB_END_TIME=$end_time
if [[ $end_time =~ ^[0-9]+$ ]]; then
    (sleep $((end_time - $(date +%s) - 5)) && has_saved && scontrol requeue "$SLURM_JOB_ID") >/dev/null 2>&1 &
    trap "kill $! 2>/dev/null" EXIT
fi

# On scancel or preemption, keep running while the run saves. Slurm requeues a preempted job itself.
trap 'terminated_by_slurm=yes' TERM
srun {shlex.join(srun_options)} --kill-on-bad-exit=0 --wait={_STRAGGLER_TIMEOUT_SECONDS} \\
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' bash \\
    {client.format_python_command(site, ["-m", "norglm", recipe.stage.subcommand])} "$recipe"
status=$?

case $status in
    0 | 2 | {EXIT_STOP_REQUESTED}) should_requeue=no ;;  # Success, a user error, or a stop request.
    {EXIT_OUT_OF_TIME}) should_requeue=yes ;;
    *) has_saved && should_requeue=yes ;;  # A crash, after some progress.
esac
if [ "$should_requeue" = yes ] && [ -z "$terminated_by_slurm" ]; then
    retry_command scontrol requeue "$SLURM_JOB_ID"
fi
exit $status"""
