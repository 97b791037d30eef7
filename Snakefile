# Rebuilds Tables 1-7 of Udomcharoenchaikit et al. (EMNLP 2022). Settings: config.yaml.

from snakemake.utils import min_version

from cfdebias.experiment.execution.session import WorkflowSession

min_version("9.27")

session = WorkflowSession(workflow, config)
shell.prefix(session.build_shell_prefix())


report: "workflow/report/workflow.rst"


wildcard_constraints:
    task="[^/]+",
    split="[^/]+",
    system="[^/]+",
    model="[^/]+",
    seed=r"\d+",
    key="[0-9a-f]{10}",


include: "workflow/rules/common.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/bias.smk"
include: "workflow/rules/models.smk"
include: "workflow/rules/evaluation.smk"
include: "workflow/rules/report.smk"


onstart:
    session.start_run(plan.training_specs)


rule all:
    default_target: True
    input:
        paths.list_record_paths(),
        rules.collect.output,
        rules.significance.output,
        rules.report.output,
