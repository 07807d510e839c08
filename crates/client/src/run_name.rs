//! The name of the training run, as its launcher gives it to every rank.

use forebay_proto::MAX_RUN_NAME_BYTES;

/// `variable` reads the environment. The name is empty if there is no launcher.
pub(crate) fn from_launcher(variable: impl Fn(&str) -> Option<String>) -> String {
    let torchrun = || variable("TORCHELASTIC_RUN_ID").filter(|id| id != "none");
    let slurm = || {
        let (id, step) = (variable("SLURM_JOB_ID")?, variable("SLURM_STEP_ID"));
        Some(format!("slurm-{id}{}", step.map(|step| format!(".{step}")).unwrap_or_default()))
    };
    // The pods of an indexed Job are named after it and their index.
    let kubernetes = || {
        let suffix = format!("-{}", variable("JOB_COMPLETION_INDEX")?);
        Some(variable("HOSTNAME")?.strip_suffix(&suffix)?.to_owned())
    };
    let mut name = torchrun().or_else(slurm).or_else(kubernetes).unwrap_or_default();
    name.truncate(name.floor_char_boundary(MAX_RUN_NAME_BYTES));
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_gives_all_ranks_one_name() {
        for (environment, name) in [
            ("", ""),
            ("TORCHELASTIC_RUN_ID=sweep-3 SLURM_JOB_ID=7", "sweep-3"),
            ("TORCHELASTIC_RUN_ID=none SLURM_JOB_ID=7", "slurm-7"),
            ("SLURM_JOB_ID=7 SLURM_STEP_ID=2", "slurm-7.2"),
            ("JOB_COMPLETION_INDEX=12 HOSTNAME=vit-b-12", "vit-b"),
            ("JOB_COMPLETION_INDEX=12 HOSTNAME=some-node", ""),
        ] {
            let variable = |wanted: &str| {
                let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(key, _)| *key == wanted).map(|(_, value)| value.to_owned())
            };
            assert_eq!(from_launcher(variable), name, "{environment}");
        }
    }
}
