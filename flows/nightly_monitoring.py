"""Score what is new, and pass on the job's alerts, one message per machine.

Copy it, and make `notify` reach your pager or chat. configs/pumps.yaml is a job to start from.
"""

from collections import defaultdict

from mahalpipe.flows import run_job
from mahalpipe.report.text import alert_text

# isort: split
# After mahalpipe, which turns Prefect's telemetry off before Prefect loads.
from prefect import flow, get_run_logger, task


@task(retries=3, retry_delay_seconds=60)
def notify(subject: str, lines: list[str]) -> None:
    get_run_logger().warning("%s\n%s", subject, "\n".join(lines))


@flow(name="nightly-monitoring")
def nightly_monitoring(job: str) -> dict[str, list[str]]:
    """Returns the messages, by subject. Each line starts with the id that `accept` takes."""
    # This also emits mahalpipe.alert, and no later run repeats an alert that the server has taken.
    # If `notify` fails for good, so does this flow, and `mahalpipe alerts` lists what was missed.
    summary = run_job(job)
    messages = defaultdict(list)
    for alert in summary["alerts"]:
        group = alert.get("group")
        subject = summary["name"] if group is None else f"{summary['name']}: {group}"
        messages[subject].append(f"{alert['id']}  {alert_text(alert)}")
    for subject, lines in messages.items():
        notify(subject, lines)
    return dict(messages)
