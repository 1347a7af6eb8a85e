"""Write the simulated pump fleet: `python data/simulate_pumps.py [FOLDER]`.

Eight pumps report every five minutes for twelve days. Each sensor follows the load along a curve
of that pump's own, with noise. The last four days hold the faults.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SEED = 7
PUMPS = np.arange(1, 9)
TIMES = np.arange("2026-03-01", "2026-03-13", np.timedelta64(5, "m"), dtype="datetime64[s]")

# pump, sensor, first and last reading, and what is added
FAULTS = [
    (3, "temperature", "2026-03-09T09:00", "2026-03-12T23:55", 4.0),  # a new bearing runs warmer
    (7, "vibration", "2026-03-12T02:10", "2026-03-12T03:40", 0.9),  # a passing fault
]


def readings(pump: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng([SEED, pump])
    days = (TIMES - TIMES[0]) / np.timedelta64(1, "D")
    load = 0.65 - 0.25 * np.cos(2 * np.pi * (days - 0.1)) + random.uniform(-0.06, 0.06, len(days))
    build = random.uniform(0.9, 1.1, 3)
    noise = random.normal(size=(3, len(days)))
    return {
        "load": 100 * load,
        "vibration": build[0] * (1.2 + 2.5 * load**2) + 0.1 * noise[0],
        "temperature": build[1] * (40 + 25 * load) + 0.5 * noise[1],
        "pressure": build[2] * (7 - 3 * load**2) + 0.05 * noise[2],
    }


def fleet() -> pa.Table:
    tables = []
    for pump in PUMPS:
        columns = readings(pump)
        for faulty, sensor, first, last, change in FAULTS:
            during = (np.datetime64(first) <= TIMES) & (np.datetime64(last) >= TIMES)
            columns[sensor] += change * (during & (pump == faulty))
        rounded = {name: values.round(2) for name, values in columns.items()}
        tables.append(pa.table({"time": TIMES, "pump": np.full(len(TIMES), pump), **rounded}))
    return pa.concat_tables(tables).sort_by([("time", "ascending"), ("pump", "ascending")])


def write(root: Path) -> None:
    rows = fleet()
    dates = rows["time"].to_numpy().astype("datetime64[D]")
    for date in np.unique(dates):
        folder = root / f"date={date}"
        folder.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows.filter(dates == date), folder / "part-0.parquet", compression="zstd")


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "pumps")
