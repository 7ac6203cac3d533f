//! Builds and starts the client from the connection options.

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use zk_curator_recipes::{
    Acl, AuthId, Curator, CuratorBuilder, Error, Permission, TlsCa, TlsCerts, TlsIdentity,
    TlsOptions,
};

use crate::UsageError;
use crate::arguments::{ConnectionOptions, PASSWORD_VARIABLE};

const MAX_RETRIES: u32 = 10;

pub fn start_client(options: &ConnectionOptions) -> Result<Curator> {
    Ok(configure_client(options).map_err(UsageError)?.start()?)
}

/// Returns a client builder for `options`. Fails only if an option value, or a file that an option
/// names, is invalid.
fn configure_client(options: &ConnectionOptions) -> Result<CuratorBuilder> {
    let servers = options
        .servers
        .as_deref()
        .context("no server list is set; pass --servers or set ZK_SERVERS")?;
    // Retry a request that a disconnect interrupted. The error for an elapsed connection timeout
    // has no path and is not retried, so a request to unreachable servers fails after one
    // `options.connection_timeout`.
    let retry_policy = |retry_count, _, error: &Error| {
        (retry_count < MAX_RETRIES && error.path().is_some()).then_some(Duration::ZERO)
    };
    let mut builder = Curator::builder(servers)
        .namespace(options.namespace.clone().unwrap_or_default())
        .session_timeout(options.session_timeout)
        .connection_timeout(options.connection_timeout)
        .retry_policy(retry_policy)
        .default_data(format!(
            "zklock {}:{}",
            sysinfo::System::host_name().unwrap_or_default(),
            std::process::id()
        ));

    match &options.user {
        Some(user) => {
            // The server accepts any user name, so a mistyped name would authenticate as another
            // user.
            ensure!(
                !user.contains(':'),
                "--user contains ':'; pass the password in {PASSWORD_VARIABLE} or --password-file"
            );
            ensure!(
                user == user.trim(),
                "--user {user:?} starts or ends with whitespace"
            );
            builder = builder.digest_auth(user, &read_password(options)?);
        }
        None => ensure!(
            options.password_file.is_none() && !options.private,
            "--password-file and --private require --user"
        ),
    }
    if options.private {
        builder = builder.acl_provider(|_: &str| vec![Acl::new(Permission::ALL, AuthId::authed())]);
    }
    if let Some(tls_options) = build_tls_options(options)? {
        builder = builder.tls(tls_options);
    }
    Ok(builder)
}

fn read_password(options: &ConnectionOptions) -> Result<String> {
    let password = match &options.password_file {
        Some(file) => {
            let first_line = read_text_file("--password-file", file)?
                .split(['\r', '\n'])
                .next()
                .unwrap_or_default()
                .to_owned();
            ensure!(
                first_line == first_line.trim(),
                "the password in --password-file {file:?} has leading or trailing spaces; if they \
                 are part of the password, pass it in {PASSWORD_VARIABLE}"
            );
            first_line
        }
        None => {
            let password = env::var(PASSWORD_VARIABLE).unwrap_or_default();
            ensure!(
                !password.ends_with(['\r', '\n']),
                "{PASSWORD_VARIABLE} ends with a line break; remove the trailing CR or LF"
            );
            password
        }
    };
    ensure!(
        !password.is_empty(),
        "--user requires a password in {PASSWORD_VARIABLE} or on the first line of --password-file"
    );
    Ok(password)
}

fn build_tls_options(options: &ConnectionOptions) -> Result<Option<TlsOptions>> {
    let ca_file = match (&options.tls_ca, &options.tls_cert, &options.tls_key) {
        (None, None, None) => return Ok(None),
        (Some(ca_file), None, None) | (Some(ca_file), Some(_), Some(_)) => ca_file,
        _ => bail!("--tls-cert and --tls-key must be set together, and require --tls-ca"),
    };
    let ca_pem = read_text_file("--tls-ca", ca_file)?;
    // The client accepts a CA file without certificates, and every handshake would then fail
    // without a diagnostic.
    ensure!(
        ca_pem.contains("-----BEGIN CERTIFICATE-----"),
        "--tls-ca {ca_file:?} contains no PEM certificate"
    );
    let ca_certificate =
        TlsCa::from_pem(&ca_pem).with_context(|| format!("cannot parse --tls-ca {ca_file:?}"))?;
    let mut certs = TlsCerts::builder().with_ca(ca_certificate);
    if let (Some(cert_file), Some(key_file)) = (&options.tls_cert, &options.tls_key) {
        let cert_pem = read_text_file("--tls-cert", cert_file)?;
        let key_pem = read_text_file("--tls-key", key_file)?;
        // Discard the parser's error, because its message could quote the private key.
        let identity = TlsIdentity::from_pem(&cert_pem, &key_pem).ok();
        certs = certs.with_identity(identity.with_context(|| {
            format!("cannot parse --tls-cert {cert_file:?} and --tls-key {key_file:?} as PEM")
        })?);
    }
    Ok(Some(TlsOptions::new().with_certs(certs.build()?)))
}

/// Reads `file` and strips a leading byte order mark. `option_name` appears in the error message.
fn read_text_file(option_name: &str, file: &Path) -> Result<String> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {option_name} {file:?}"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
