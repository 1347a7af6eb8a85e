"""The last stage: the summary, the report and the scores go out in one commit."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from mahalpipe.encoding import indented, plain
from mahalpipe.errors import listed
from mahalpipe.model.document import model_files
from mahalpipe.output.arrangement import SUPERSEDED, Arrangement, arrange, irreplaceable
from mahalpipe.output.manifest import Entry, Manifest
from mahalpipe.pipeline.run import Run
from mahalpipe.report import summary as summaries
from mahalpipe.report.summary import Summary
from mahalpipe.scoring.staging import Outcome
from mahalpipe.sources.dataset import file_names
from mahalpipe.version import FORMAT_VERSION


class Publisher:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.summary: Summary | None = None  # once a commit has been attempted

    def publish(self) -> Summary:
        if self.summary is not None and self.run.folder.finish_commit():  # a retry of this stage
            return self.summary
        idle = self.run.outcome is None and not self.run.refitted
        if last := idle and self.run.folder.summary():
            summary = self._finish(last | {"partitions": [], "alerts": []}, 0)
            self.run.folder.store.write(self.run.folder.at("summary.json"), _json(summary))
        else:
            summary = self._commit()
        with suppress(OSError):  # the result stands, and the next run tidies again
            self._tidy()
        return summary

    def _commit(self) -> Summary:
        model, manifest = self.run.model, self.run.manifest
        files = model_files(model)
        summary: Summary = {
            "format_version": FORMAT_VERSION,
            "name": self.run.job.name,
            "rows": {"fitted": model.training["rows"], "scored": 0, "skipped": 0},
            "outliers": None,
            **summaries.describe_model(model),
            "warnings": list(model.warnings),
            "alerts": [],
        }
        entries, moves, deletions = manifest.entries, list[tuple[str, str]](), list[str]()
        if self.run.outcome is None:
            stay = [name for name in manifest.files if name == "report.html"]
            if any(entry.model_id != model.model_id for entry in entries):
                summary["warnings"].append("scores/ is from an earlier model until `score` is run.")
            summary = self._finish(summary, 0)
        else:
            stay, (entries, moves, deletions) = (
                [],
                self._arrange(self.run.outcome, summary["warnings"]),
            )
            summary = self._describe_scores(summary, self.run.outcome, entries)
            files |= self._report(summary, self.run.outcome, entries)
        summary["seconds"] = round(time.perf_counter() - self.run.started, 3)
        files["summary.json"] = _json(summary)
        deletions += [name for name in manifest.files if name not in files and name not in stay]
        result_key = self.run.result_key if self.run.outcome else None
        following = Manifest(
            entries, [*files, *stay], self.run.fit_key, model.model_id, self.run.trained, result_key
        )
        self.summary = summary
        self.run.folder.commit(following, files, moves, deletions)
        return summary

    def _arrange(self, outcome: Outcome, warnings: list[str]) -> Arrangement:
        job, due, manifest = self.run.job, self.run.due, self.run.manifest
        finished = [unit.entry for unit in outcome.units]
        if precious := irreplaceable(finished, due.replaced):
            scopes = sorted({scope for entry in precious for scope in entry.scopes})
            warnings.append(
                f"The new scores of {listed(scopes, 3)} may lack rows or outliers that the earlier "
                f"ones had, so those were moved to {SUPERSEDED}/."
            )
        if not any(entry.size for entry in (*finished, *due.history)):
            finished.append(self.run.scores.stage_empty_file(self.run.folder))
        renumber = job.output.rescore != "new"
        return arrange(finished, due.history, manifest.entries, renumber, precious)

    def _describe_scores(self, summary: Summary, outcome: Outcome, entries: list[Entry]) -> Summary:
        job, dataset = self.run.job, self.run.scores.dataset
        overlaps = any(
            p.identity in self.run.trained for unit in dataset.units for p in unit.pieces
        )
        same_rows = job.train is None and not job.model.path
        disjoint = job.train and job.input.where and job.input.where != job.train.where
        evaluated = ("training", True) if same_rows else ("input", overlaps and not disjoint)
        scores, warnings = summaries.describe_scores(
            job, self.run.scores.scorer, entries, outcome.tally, evaluated
        )
        fresh = [unit for unit in outcome.units if unit.entry.key not in self.run.due.published]
        summary |= scores | summaries.describe_new_work(job, fresh, entries)
        summary["rows"] = {"fitted": self.run.model.training["rows"], **scores["rows"]}
        summary["warnings"] += dataset.warnings + self.run.due.warnings + warnings
        return self._finish(
            summary, len({name for unit in outcome.units for name in unit.files_read})
        )

    def _finish(self, summary: Summary, files_scored: int) -> Summary:
        """Adds what is true of this run rather than of the output."""
        dataset = self.run.planned.input or (
            self.run.planned.training and self.run.planned.training.dataset
        )
        total = len(file_names(dataset.units)) if dataset else 0
        owed = [alert for alert in self.run.owed_alerts if alert not in summary["alerts"]]
        return plain(
            summary
            | {
                "files": {
                    "total": total,
                    "read_for_fit": self.run.files_read_for_fit,
                    "scored": files_scored,
                },
                "warnings": list(dict.fromkeys(summary["warnings"])),
                "alerts": owed + summary["alerts"],
                "output": self.run.folder.path,
                "finished": datetime.now(UTC).isoformat(timespec="seconds"),
                "seconds": round(time.perf_counter() - self.run.started, 3),
            }
        )

    def _report(self, summary: Summary, outcome: Outcome, entries: list[Entry]) -> dict[str, bytes]:
        if not self.run.job.output.report:
            return {}
        try:
            from mahalpipe.report.page import render

            partitions = list(summaries.by_partition(entries).values())
            return {
                "report.html": render(
                    self.run.job, self.run.model, summary, outcome.tally, partitions
                )
            }
        except Exception as error:  # whatever went wrong, the scores are worth more
            summary["warnings"].append(
                f"The report could not be drawn ({type(error).__name__}: {error})."
            )
            return {}

    def _tidy(self) -> None:
        """Drops what no later run can use."""
        folder, training = self.run.folder, self.run.planned.training
        if self.run.scoring:
            folder.tidy("staging")
            folder.tidy("tallies", {entry.key for entry in self.run.due.due})
        if training and self.run.files_read_for_fit:
            census = training.unit_census(self.run.engine, folder.cache("moments"))
            folder.tidy("moments", set(map(census.cache_key, self.run.training_units)))
        if self.run.scoring and (self.run.fitting or self.run.job.model.path):
            folder.tidy("csv", self.run.copies.names)


def _json(summary: Summary) -> bytes:
    return indented(summary, 2).encode(errors="replace") + b"\n"
