"""Pass 2: score each unit into a staged file, unless that is done already, and tally them all."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat

import pyarrow as pa

from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, Engine, budget, passes
from mahalpipe.job import Settings
from mahalpipe.job.schema import Alerts, Output
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output.arrangement import staged_name
from mahalpipe.output.folder import OutputFolder
from mahalpipe.output.manifest import Entry
from mahalpipe.output.reconcile import Reconciled
from mahalpipe.scoring import columns
from mahalpipe.scoring.bundles import BundleScorer, in_bundles
from mahalpipe.scoring.chain import LINKS, Chain
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.tallier import Tallier
from mahalpipe.scoring.tally import Tally
from mahalpipe.scoring.units import Outcome, UnitScorer, Work
from mahalpipe.scoring.writer import write_scores
from mahalpipe.sources.bundles import bundled
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import FileUnit, Unit, scope_places, scope_versions
from mahalpipe.version import NUMERICS


@dataclass(frozen=True, eq=False)
class ScoringPlan:
    """A scoring pass that is ready to run."""

    output: Output
    dataset: Dataset[FileUnit]
    scorer: Scorer
    carried: pa.Schema
    schema: pa.Schema
    settings_key: str
    wanted: list[Entry]  # one per unit
    alerts: Alerts | None

    @classmethod
    def make(cls, job: Settings, model: FittedModel, dataset: Dataset[FileUnit]) -> ScoringPlan:
        names = columns.carried_names(dataset.catalog, job.output, model.spec)
        carried = columns.carried_schema(dataset.catalog, names)
        scorer = Scorer.make(job, model, dataset, names)
        fields = [*carried, *columns.added_schema(scorer, job.output)]
        schema = pa.schema(fields, {"model_id": model.model_id})
        layout = (job.output.rows, [(field.name, str(field.type)) for field in fields])
        reading = (scorer.label, scorer.reader.fingerprint, job.input.csv)
        settings_key = digest(model.decision, layout, reading, *filter(None, [model.spec.time]))
        slack = scorer.model.gaussians.slack if model.gaussians.constraints else None
        # A cutoff that spans the whole input ties each unit's scores to every other unit.
        spanning = [unit.key for unit in dataset.units if model.decision.spans_input]
        run_key = digest(NUMERICS, settings_key, model.model_id, slack, spanning)
        trained = scorer.membership.identities if scorer.membership else frozenset()
        versions = scope_versions(dataset.units)

        def entry_for(unit: FileUnit) -> Entry:
            fitted = [piece.identity in trained for piece in unit.pieces]
            whole_files = (p.source.file for p in unit.pieces if unit.partition and not p.first_row)
            return Entry(
                key=digest(run_key, unit.key, unit.partition, fitted),
                settings=settings_key,
                model_id=model.model_id,
                partition=unit.partition,
                scopes={scope: versions[scope] for scope in unit.scopes},
                files=[file.member for file in whole_files],
                places=scope_places([unit]),
            )

        wanted = list(map(entry_for, dataset.units))
        return cls(job.output, dataset, scorer, carried, schema, settings_key, wanted, job.alerts)

    @property
    def added_columns(self) -> int:
        return sum(max(kind.num_fields, 1) for kind in self.schema.types[len(self.carried) :])

    @property
    def _bundles(self) -> bool:
        """Alerts and series are followed unit by unit."""
        return not (self.alerts or self.scorer.model.spec.time)

    @cached_property
    def demand(self) -> Demand:
        dataset: Dataset[Unit] = self.dataset
        if self._bundles:
            dataset = replace(dataset, units=bundled(dataset.units, self.scorer.reader))
        unit_bytes = budget.unit_bytes(dataset, self.scorer.reader, self.added_columns)
        # In time order, one batch is read while the last is written.
        unit_bytes *= 2 if self.scorer.model.spec.time else 1
        return Demand(unit_bytes, self.scorer.shared_bytes)

    def run(
        self, engine: Engine, folder: OutputFolder, due: Reconciled, force: bool, demand: Demand
    ) -> Outcome:
        keys = {entry.key for entry in due.due}
        work = [
            Work(unit, entry, due.published.get(entry.key))
            for unit, entry in zip(self.dataset.units, self.wanted, strict=True)
            if entry.key in keys
        ]
        # What a killed run has left must not take the room that this one needs.
        folder.tidy("staging", () if force else {f"{key}.parquet" for key in keys})
        if not (work or self.scorer.model.spec.time):
            return Outcome([], Tally.empty())
        scorer = self.scorer.with_cutoff(engine, self.dataset)
        scorer = replace(scorer, reader=passes.tuned(scorer.reader, engine, len(work)))
        n_rows = sum(each.unit.n_rows for each in work)
        tallier = Tallier.make(scorer, self.carried, self.output, n_rows)
        tallies = folder.cache("tallies", not force, listed=True)
        hashes = folder.cache("rows") if self.output.rescore == "new" else None
        task = UnitScorer(
            tallier,
            self.output,
            self.carried,
            self.schema,
            folder.store,
            folder.path,
            tallies,
            hashes,
            self.alerts is not None,
        )
        if scorer.model.spec.time:
            everything = map(Work, self.dataset.units, self.wanted, repeat(None))
            event_rows = self.alerts.event_rows if self.alerts else None
            chain = Chain(task, engine, folder.cache(LINKS), due, demand, event_rows)
            return chain.score(list(everything))
        items = in_bundles(work, scorer.reader) if self._bundles else work
        return engine.map_reduce("Scoring", items, BundleScorer(task), Outcome.merge, demand)

    def stage_empty_file(self, folder: OutputFolder) -> Entry:
        """So that readers of a result with no rows still find its columns."""
        model_id = self.scorer.model.model_id
        entry = Entry(digest(self.settings_key, model_id), self.settings_key, model_id, "", {})
        path = folder.at(staged_name(entry.key))
        write_scores(
            folder.store, path, self.schema, [], 0, entry.footer_metadata, even_if_empty=True
        )
        stat = folder.store.stat(path)
        return replace(entry, size=stat.size if stat else 0)
