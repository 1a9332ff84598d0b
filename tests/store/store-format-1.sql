-- A store as format 1 wrote it. Never edit this file: every later release must open it.
BEGIN TRANSACTION;
CREATE TABLE trials (id INTEGER PRIMARY KEY, card TEXT, problem TEXT, method TEXT, heat REAL, record TEXT);
INSERT INTO "trials" VALUES(1,'NVIDIA H100 80GB HBM3','m=8, n=8, k=8, x=''bf16''','sweep',0.0,'{"kernel": "cuda_tiled", "fingerprint": "0", "problem": {"m": 8, "n": 8, "k": 8, "x": "bf16", "weight": "bf16", "op": "linear", "batch": 1, "device": "cuda", "out": "bf16", "layout": "nt", "bias": false, "residual": false, "activation": null, "accumulate": "accurate"}, "config": {"block_m": 64}, "machine": {"name": "NVIDIA H100 80GB HBM3", "arch": 90, "sms": 132, "cache_bytes": 52428800, "clock_mhz": 1980, "bandwidth_gbs": 3352.32, "software": "test"}, "method": "sweep", "status": "ok", "ours": true, "reason": "", "times_us": [1.0, 2.0, 3.0], "peer": "", "peer_us": null, "error": null, "resources": {"registers": 1, "shared_bytes": 2, "spill_bytes": 3, "threads": 4, "blocks_per_sm": 5, "occupancy": 0.5, "tiles": 6, "waves": 1.5, "padding": 0.1, "loaded_bytes": 7, "launches": 1}, "compute_floor_us": 0.0, "memory_floor_us": 0.0, "flops": 0, "cold": true, "heat": 0.0}');
CREATE INDEX by_problem ON trials (card, method, problem, heat);
COMMIT;
PRAGMA application_id = 1463963203;
PRAGMA user_version = 1;
