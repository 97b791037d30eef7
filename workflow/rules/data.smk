rule fetch:
    """Read one dataset from data_dir, download it, or generate it."""
    input:
        file=ancient(lambda wildcards: paths.find_local_files(wildcards.task, wildcards.split)),
    output:
        SHARED_DIR / "sources/{task}/{split}-{key}.parquet",
    log:
        SHARED_DIR / "logs/fetch/{task}/{split}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        task_source=plan.get_task_source,
        options=step_arguments.build_fetch_args,
        cache_directory=lambda wildcards: SHARED_DIR / "downloads",
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step fetch --task-source {params.task_source:q} --split {wildcards.split}"
        " --file {input.file:q} {params.options:q} --cache-directory {params.cache_directory:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule split:
    """Sample a stratified split from a source dataset, the same for every seed."""
    input:
        source=ancient(lambda wildcards: paths.get_source_path(wildcards.task, wildcards.split)),
    output:
        SHARED_DIR / "splits/{task}/{split}-{key}.parquet",
    log:
        SHARED_DIR / "logs/split/{task}/{split}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        options=step_arguments.build_split_args,
    shell:
        "cfdebias step split --source-path {input.source:q} --split {wildcards.split}"
        " {params.options} --log {log:q} -o {output:q}"


rule groups:
    """Compute the columns and flags that define a task's groups, for each split."""
    input:
        datasets=ancient(
            lambda wildcards: [
                paths.get_dataset_path(wildcards.task, split)
                for split in plan.get_grouped_splits(wildcards.task)[0]
            ]
        ),
        sources=ancient(lambda wildcards: paths.get_group_source_paths(wildcards.task)),
    output:
        SHARED_DIR / "groups/{task}/groups-{key}.parquet",
    log:
        SHARED_DIR / "logs/groups/{task}/groups-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        task_source=plan.get_task_source,
        options=step_arguments.build_groups_args,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step groups --task-source {params.task_source:q} {params.options}"
        " --dataset-paths {input.datasets:q} --source-paths {input.sources:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule artifacts:
    """Find the words, phrases and features that predict the label in the training split."""
    input:
        dataset=ancient(get_training_dataset),
    output:
        SHARED_DIR / "artifacts/{task}/artifacts-{key}.json",
    log:
        SHARED_DIR / "logs/artifacts/{task}/artifacts-{key}.log",
    conda:
        CONDA_ENV
    resources:
        mem_mb=scale_by_attempt(8000),
        runtime=scale_by_attempt(30),
    params:
        task_source=plan.get_task_source,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step artifacts --task-source {params.task_source:q}"
        " --dataset-path {input.dataset:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"
