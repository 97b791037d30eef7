rule report:
    """Write the tables, figures and pages from the score files only.

    Which tables can be built is known only afterwards, so the stamp file lists them.
    """
    input:
        rules.collect.output,
        rules.significance.output,
    output:
        [
            mark_for_report(name)
            for name in rerun_triggers.filter_written_outputs([*TABLE_TITLES, *FIGURE_TITLES])
        ],
        expand(OUTPUT_DIR / "pages/{name}.md", name=PAGE_TITLES),
        summary=OUTPUT_DIR / "README.md",
        stamp=rerun_triggers.stamp_paths["report"],
    log:
        OUTPUT_DIR / "logs/report.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        directory=lambda wildcards, output: Path(output.summary).parent,
        setting=read_report_caption,
    shell:
        "cfdebias step report --directory {params.directory:q} --log {log:q} -o {output.stamp:q}"


rule one_table:
    """Allow a table or a figure to be requested as a target."""
    input:
        ancient(rerun_triggers.require_report_stamp),
    output:
        update(OUTPUT_DIR / "{kind,tables|figures}/{file}"),
    log:
        OUTPUT_DIR / "logs/{kind}/{file}.log",
    localrule: True
    conda:
        CONDA_ENV
    shell:
        "test -e {output:q} || ! echo {output:q} is not written. README.md says what it needs. >&2"


ruleorder: report > one_table
