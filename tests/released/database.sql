BEGIN TRANSACTION;
CREATE TABLE clock (
	origin INTEGER NOT NULL, 
	tick BIGINT NOT NULL, 
	CONSTRAINT pk_clock PRIMARY KEY (origin)
);
INSERT INTO "clock" VALUES(576126,1);
CREATE TABLE gemmtune_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT gemmtune_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "gemmtune_version" VALUES('0003');
CREATE TABLE jobs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	name TEXT NOT NULL, 
	origin VARCHAR(16) NOT NULL, 
	target_key VARCHAR(24) NOT NULL, 
	budget_s DOUBLE NOT NULL, 
	shrunk BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, priority INTEGER DEFAULT '0' NOT NULL, order_key VARCHAR(24), 
	CONSTRAINT fk_jobs_target_key FOREIGN KEY(target_key) REFERENCES targets ("key")
);
INSERT INTO "jobs" VALUES(1,'p.json','local','c214891c49f21996b07ed486',2.0,0,1.79861207589813637736e+09,0,NULL);
CREATE TABLE loads (
	"key" VARCHAR(24) NOT NULL, 
	row_count INTEGER NOT NULL, 
	sizes JSON NOT NULL, 
	CONSTRAINT pk_loads PRIMARY KEY ("key")
);
INSERT INTO "loads" VALUES('96726657ad90a68afbe501fb',24,'[7, 7, 6, 4]');
CREATE TABLE problems (
	"key" VARCHAR(24) NOT NULL, 
	site_key VARCHAR(24) NOT NULL, 
	bucket INTEGER NOT NULL, 
	CONSTRAINT pk_problems PRIMARY KEY ("key"), 
	CONSTRAINT fk_problems_site_key FOREIGN KEY(site_key) REFERENCES sites ("key")
);
INSERT INTO "problems" VALUES('e03ee8f995f6352307565b74','d979c60bc7774916efb31aec',24);
CREATE TABLE rechecks (
	winner_id INTEGER NOT NULL, 
	mix_key VARCHAR(24) NOT NULL, 
	first_us DOUBLE NOT NULL, 
	latest_us DOUBLE NOT NULL, 
	checked_at DOUBLE NOT NULL, 
	CONSTRAINT pk_rechecks PRIMARY KEY (winner_id), 
	CONSTRAINT fk_rechecks_winner_id FOREIGN KEY(winner_id) REFERENCES winners (id)
);
INSERT INTO "rechecks" VALUES(1,'e80d7a530cf146ccb1d31eb6',1.60815500066746608354e+02,1.60815500066746608354e+02,1.79861207848266625407e+09);
CREATE TABLE sites (
	"key" VARCHAR(24) NOT NULL, 
	site JSON NOT NULL, 
	CONSTRAINT pk_sites PRIMARY KEY ("key")
);
INSERT INTO "sites" VALUES('d979c60bc7774916efb31aec','{"form": "ragged_m", "dtype": "bfloat16", "m": null, "n": 32, "k": 32, "groups": 4, "a_major": "k", "b_major": "k", "aligned": true, "epilogue": null, "top_k": 0, "call": null}');
CREATE TABLE snapshots (
	name VARCHAR(100) NOT NULL, 
	digest VARCHAR(24) NOT NULL, 
	winners INTEGER NOT NULL, 
	created_at DOUBLE NOT NULL, 
	content BLOB NOT NULL, 
	CONSTRAINT pk_snapshots PRIMARY KEY (name)
);
INSERT INTO "snapshots" VALUES('monday','efaaf33ae4d438315be4163e',1,1.79861208253840899472e+09,X'789C6D51CB8EA33010BCF315A3BE2E41363686E4574651D4E08678070C3226AB28CABF4F3B99EC4B232EA6EBD155F62D8381A6296E9E4EABC7653DCF110E6F32CFC0E3447C8469F616AFC0932E1046B2277C50EA7D6364299AB2A854A3C59E09D60DB42610A847EC9542D256AB46C9AA252D8DA264B3BA482B93DEB31BE069C29F7380037C400E38BAC19385430C1BE5D0FE0376388E70F0DB38E660E375E170D0F6E38C511A866971E33C6CF4A2F473989811701838F2C48C21CCDBC28B75CE7E0755E630BDC8FEF91FE7E5C490B86747CE19310C145F492D5D5CC7EE9C39746726E55F3704DDB2B1FB7AC6C08BDAEBA35CA94AAD1B9E4E69E19DE3E0E44697A01B745B7C1A2DD89D69172FD3AEEF1D3B8942168F32FEE2ACC31D13475CD79D5DB939E8625FC8B469DE424A022595ADD1B2EA1B6181778CAE0D18AEC9FA374776B66EB4EA658535A4868FF050165216E247B74925D238B838F325802A4C2192D76BF29755A54A234D5DC9BAA66F35DB4A2129FE47EECFFBECD05B67F1CFE377B3EFDDC00AD67E50F0945A7E952898E7E129FCE5BCA7F054BD8BBCD4B9E04F1A5134B2AA8410C6D4DA986F26E9758FD931BB679F2123DB5C');
CREATE TABLE targets (
	"key" VARCHAR(24) NOT NULL, 
	device_key VARCHAR(24) NOT NULL, 
	target JSON NOT NULL, 
	CONSTRAINT pk_targets PRIMARY KEY ("key")
);
INSERT INTO "targets" VALUES('c214891c49f21996b07ed486','b8f20f5a44ce0c9e0d00c826','{"device": {"name": "cpu", "arch": 0, "sms": 4, "shared_bytes": 232448}, "families": {"triton": {"triton": "3.6.0", "source": "53261675177e"}, "cute": {"nvidia-cutlass-dsl": "4.9.1", "apache-tvm-ffi": "0.1.16", "source": "2e2b6415f80d"}, "library": {"torch": "2.11.0+cu130", "triton": "3.6.0", "source": "1cd7843f15a7"}, "user": {"triton": "3.6.0"}}}');
CREATE TABLE task_loads (
	task_id INTEGER NOT NULL, 
	position INTEGER NOT NULL, 
	load_key VARCHAR(24) NOT NULL, 
	load_origin VARCHAR(16) NOT NULL, 
	load_weight DOUBLE NOT NULL, 
	CONSTRAINT pk_task_loads PRIMARY KEY (task_id, position), 
	CONSTRAINT fk_task_loads_task_id FOREIGN KEY(task_id) REFERENCES tasks (id), 
	CONSTRAINT fk_task_loads_load_key FOREIGN KEY(load_key) REFERENCES loads ("key")
);
INSERT INTO "task_loads" VALUES(1,0,'96726657ad90a68afbe501fb','synthetic',1.0);
CREATE TABLE tasks (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	job_id INTEGER NOT NULL, 
	problem_key VARCHAR(24) NOT NULL, 
	label TEXT NOT NULL, 
	miss_key VARCHAR(24), 
	state VARCHAR(16) NOT NULL, 
	worker VARCHAR(64), 
	lease_until DOUBLE, 
	attempts INTEGER NOT NULL, 
	spent_s DOUBLE NOT NULL, 
	trial_count INTEGER NOT NULL, 
	winner_id INTEGER, 
	error TEXT, 
	finished_at DOUBLE, worth DOUBLE DEFAULT '0' NOT NULL, 
	CONSTRAINT fk_tasks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id), 
	CONSTRAINT fk_tasks_problem_key FOREIGN KEY(problem_key) REFERENCES problems ("key"), 
	CONSTRAINT uq_tasks_miss_key UNIQUE (miss_key), 
	CONSTRAINT fk_tasks_winner_id FOREIGN KEY(winner_id) REFERENCES winners (id)
);
INSERT INTO "tasks" VALUES(1,1,'e03ee8f995f6352307565b74','problem',NULL,'done','vm:17180:c6defcd8',NULL,1,2.50398431899998286098e+00,4,1,NULL,1.79861207846514892577e+09,5.00375466666666657289e+00);
CREATE TABLE traffic (
	problem_key VARCHAR(24) NOT NULL, 
	target_key VARCHAR(24) NOT NULL, 
	row_count INTEGER NOT NULL, 
	recent_calls DOUBLE NOT NULL, 
	total_calls DOUBLE NOT NULL, 
	loads JSON NOT NULL, 
	solved JSON, 
	seen_at DOUBLE NOT NULL, reviewed_at DOUBLE DEFAULT '0' NOT NULL, reviewed_calls DOUBLE DEFAULT '0' NOT NULL, saved_us DOUBLE DEFAULT '0' NOT NULL, planned JSON, planned_at DOUBLE DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_traffic PRIMARY KEY (problem_key, target_key), 
	CONSTRAINT fk_traffic_problem_key FOREIGN KEY(problem_key) REFERENCES problems ("key"), 
	CONSTRAINT fk_traffic_target_key FOREIGN KEY(target_key) REFERENCES targets ("key")
);
CREATE TABLE trials (
	id INTEGER NOT NULL, 
	problem_key VARCHAR(24) NOT NULL, 
	load_key VARCHAR(24) NOT NULL, 
	load_origin VARCHAR(16) NOT NULL, 
	load_weight DOUBLE NOT NULL, 
	target_key VARCHAR(24) NOT NULL, 
	family_key VARCHAR(24) NOT NULL, 
	kernel TEXT NOT NULL, 
	config JSON NOT NULL, 
	phase VARCHAR(16) NOT NULL, 
	outcome VARCHAR(16) NOT NULL, 
	error TEXT, 
	time_us DOUBLE, 
	samples_us JSON NOT NULL, 
	conditions JSON NOT NULL, 
	compile_s DOUBLE NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_trials PRIMARY KEY (id), 
	CONSTRAINT fk_trials_problem_key FOREIGN KEY(problem_key) REFERENCES problems ("key"), 
	CONSTRAINT fk_trials_load_key FOREIGN KEY(load_key) REFERENCES loads ("key"), 
	CONSTRAINT fk_trials_target_key FOREIGN KEY(target_key) REFERENCES targets ("key")
);
INSERT INTO "trials" VALUES(1,'e03ee8f995f6352307565b74','96726657ad90a68afbe501fb','synthetic',1.0,'c214891c49f21996b07ed486','2729c29b8cc95581c3965c6d','triton.tma','{"block_m": 64, "block_n": 64, "block_k": 64, "warps": 4, "stages": 4, "swap_ab": false, "flatten": true, "persistent": true, "tma_store": true, "store_parts": 1, "split_k": 1, "order": 0, "band": 8, "stream_b": false}','search','ok',NULL,2.27992701999937708023e+05,'[239203.80800018393, 210721.1389998156, 227992.7019999377]','{"sm_clock_mhz": null, "memory_clock_mhz": null, "temperature_c": null, "power_w": null, "throttling": []}',4.9245420000261219684e-03,1.79861207758111310006e+09);
INSERT INTO "trials" VALUES(2,'e03ee8f995f6352307565b74','96726657ad90a68afbe501fb','synthetic',1.0,'c214891c49f21996b07ed486','19a659de218a26305eb77548','library.aten','{}','search','ok',NULL,5.45831999943402479402e+02,'[256.00899994060455, 545.8319999434025, 2621.999999973923]','{"sm_clock_mhz": null, "memory_clock_mhz": null, "temperature_c": null, "power_w": null, "throttling": []}',1.83959189998859073966e-02,1.79861207799978423116e+09);
INSERT INTO "trials" VALUES(3,'e03ee8f995f6352307565b74','96726657ad90a68afbe501fb','synthetic',1.0,'c214891c49f21996b07ed486','2729c29b8cc95581c3965c6d','triton.tma','{"block_m": 64, "block_n": 64, "block_k": 64, "warps": 4, "stages": 4, "swap_ab": false, "flatten": true, "persistent": true, "tma_store": false, "store_parts": 1, "split_k": 1, "order": 0, "band": 8, "stream_b": false}','search','ok',NULL,1.45847952999929490031e+05,'[145847.9529999295]','{"sm_clock_mhz": null, "memory_clock_mhz": null, "temperature_c": null, "power_w": null, "throttling": []}',5.30100700007096747867e-03,1.79861207839168858527e+09);
INSERT INTO "trials" VALUES(4,'e03ee8f995f6352307565b74','96726657ad90a68afbe501fb','synthetic',1.0,'c214891c49f21996b07ed486','19a659de218a26305eb77548','library.aten','{}','final','ok',NULL,1.60815500066746608354e+02,'[469.28899996601103, 189.93599996974808, 198.53200001307414, 187.41100006991473, 165.5300000038551, 156.03299993927067, 207.0070001991553, 161.42200001922902, 153.7280002139596, 182.88299997948343, 160.2090001142642, 152.57599989126902, 153.99800008708553, 206.70699996117037, 153.2969999971101, 172.70399985136464, 155.0699998915661, 150.9730000179843, 149.44999998078856, 148.05700016040646]','{"sm_clock_mhz": null, "memory_clock_mhz": null, "temperature_c": null, "power_w": null, "throttling": []}',0.0,1.79861207841546487809e+09);
CREATE TABLE validations (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	origin VARCHAR(16) NOT NULL, 
	device_key VARCHAR(24) NOT NULL, 
	snapshot VARCHAR(100), 
	workloads JSON NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	worker VARCHAR(64), 
	lease_until DOUBLE, 
	attempts INTEGER NOT NULL, 
	tick BIGINT, 
	verdict JSON, 
	created_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	CONSTRAINT fk_validations_snapshot FOREIGN KEY(snapshot) REFERENCES snapshots (name)
);
CREATE TABLE winners (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	site_key VARCHAR(24) NOT NULL, 
	problem_key VARCHAR(24) NOT NULL, 
	bucket INTEGER NOT NULL, 
	target_key VARCHAR(24) NOT NULL, 
	family_key VARCHAR(24) NOT NULL, 
	kernel TEXT NOT NULL, 
	config JSON NOT NULL, 
	time_us DOUBLE NOT NULL, 
	library_us DOUBLE, 
	evidence JSON, 
	promoted_at DOUBLE NOT NULL, validated BIGINT, retracted BIGINT, retraction TEXT, 
	CONSTRAINT fk_winners_site_key FOREIGN KEY(site_key) REFERENCES sites ("key"), 
	CONSTRAINT fk_winners_problem_key FOREIGN KEY(problem_key) REFERENCES problems ("key"), 
	CONSTRAINT fk_winners_target_key FOREIGN KEY(target_key) REFERENCES targets ("key")
);
INSERT INTO "winners" VALUES(1,'d979c60bc7774916efb31aec','e03ee8f995f6352307565b74',24,'c214891c49f21996b07ed486','19a659de218a26305eb77548','library.aten','{}',1.60815500066746608354e+02,1.60815500066746608354e+02,NULL,1.7986120784554979801e+09,NULL,NULL,NULL);
CREATE INDEX ix_problems_site ON problems (site_key);
CREATE INDEX ix_trials_problem ON trials (problem_key, family_key);
CREATE INDEX ix_winners_problem ON winners (problem_key, target_key);
CREATE INDEX ix_winners_site ON winners (site_key, bucket, family_key);
CREATE INDEX ix_tasks_job ON tasks (job_id);
CREATE INDEX ix_tasks_problem ON tasks (problem_key);
CREATE INDEX ix_tasks_state ON tasks (state, id);
CREATE INDEX ix_traffic_seen ON traffic (seen_at);
CREATE INDEX ix_trials_load ON trials (load_key);
CREATE INDEX ix_task_loads_load ON task_loads (load_key);
CREATE INDEX ix_validations_state ON validations (state);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',1);
INSERT INTO "sqlite_sequence" VALUES('tasks',1);
INSERT INTO "sqlite_sequence" VALUES('winners',1);
COMMIT;
