//! `forebay cancel`

use forebay_plan::Result;
use forebay_proto::v1;

use crate::{
    DEFAULT_SERVICE,
    access::Secrets,
    say,
    status::{Client, call},
};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The run's name, as `forebay status` shows it. For an unnamed run, the first 8 or more characters of its job's id
    run: String,
    /// What its trainers are told
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
    /// Whose run it is, if several teams have one of that name
    #[arg(long, value_name = "NAME")]
    team: Option<String>,
    /// The dispatcher's address
    #[arg(long, env = "FOREBAY_SERVICE", value_name = "ADDR", default_value = DEFAULT_SERVICE)]
    service: String,
    #[command(flatten)]
    secrets: Secrets,
}

pub(crate) async fn run(
    Arguments { run, reason, team, service, secrets }: Arguments,
) -> Result<()> {
    let request = v1::CancelRequest { run: run.clone(), reason, team };
    let cancel = async |mut client: Client| client.cancel(request).await;
    let v1::CancelResponse { readers } = call(&service, &secrets.load()?, cancel).await?;
    say(format_args!(
        "cancelled {run:?}, with {readers} {}",
        if readers == 1 { "loader" } else { "loaders" }
    ));
    Ok(())
}
