//! Tests TLS and SASL authentication against a real server.

use std::time::Duration;

use rcgen::{CertifiedKey, generate_simple_self_signed};
use test_support::{LockType, TestFixture, await_with_timeout, expect_error_kind};
use zk_curator_recipes::{
    Acl, AuthId, Curator, ErrorKind, Permission, TlsCa, TlsCerts, TlsIdentity, TlsOptions,
    WatchEvent,
};
use zk_curator_test::{ServerOptions, TestingServer};

/// Asserts that `client` can acquire a lock, and can write a node that only its identity may
/// access, after `expire_session` has forced a new session.
async fn assert_authenticated_across_sessions(
    client: &Curator,
    expire_session: impl AsyncFnOnce(),
) {
    let first_session_id = client.session_id();
    client
        .create("/private")
        .data("x")
        .acl([Acl::new(Permission::ALL, AuthId::authed())])
        .await
        .unwrap();
    let guard = LockType::Mutex
        .create_lock(client, "/l")
        .acquire_owned()
        .await;
    expire_session().await;
    await_with_timeout(guard.lost()).await;
    await_with_timeout(LockType::Mutex.create_lock(client, "/l").acquire_owned())
        .await
        .transaction()
        .set_data("/private", "y")
        .await
        .unwrap();
    assert_ne!(client.session_id(), first_session_id);
}

/// Asserts that a lock and a watch of `client` survive a restart of `server`.
async fn assert_session_is_resumed(client: &Curator, server: &TestingServer) {
    let guard = LockType::Mutex
        .create_lock(client, "/resumed")
        .acquire_owned()
        .await;
    let (_, watch) = client.check_exists("/watched").watched().await.unwrap();
    server.restart().await.unwrap();
    await_with_timeout(client.sync("/")).await.unwrap();
    guard.transaction().create("/watched", "").await.unwrap();
    assert_eq!(await_with_timeout(watch).await, WatchEvent::Created);
}

/// The dev-dependency on rustls enables `ring` as well as `aws-lc-rs`, so this test also covers a
/// build in which rustls cannot select a default crypto provider.
#[tokio::test]
async fn tls_authenticates_client_and_rejects_untrusted_server() {
    let CertifiedKey { cert, signing_key } =
        generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let cert = cert.pem();
    let key_pem = signing_key.serialize_pem();
    let temp_directory = tempfile::tempdir().unwrap();
    let key_store_path = temp_directory.path().join("store.pem");
    std::fs::write(&key_store_path, format!("{key_pem}{cert}")).unwrap();
    let options = ServerOptions::default()
        .with_tls_port()
        .setting("ssl.keyStore.location", key_store_path.display())
        .setting("ssl.trustStore.location", key_store_path.display());
    let server = TestingServer::start_with(options).await.unwrap();

    let create_tls_builder = |ca_cert: &str| {
        let certs = TlsCerts::builder()
            .with_ca(TlsCa::from_pem(ca_cert).unwrap())
            .with_identity(TlsIdentity::from_pem(&cert, &key_pem).unwrap())
            .build()
            .unwrap();
        TestFixture::builder_with_retries(server.tls_connect_string().unwrap())
            .tls(TlsOptions::new().with_certs(certs))
    };
    let client = create_tls_builder(&cert).connect().await.unwrap();
    assert_authenticated_across_sessions(&client, async || {
        server.expire_session(&client).await.unwrap()
    })
    .await;

    assert_session_is_resumed(&client, &server).await;

    let unrelated_cert = generate_simple_self_signed(["127.0.0.1".into()])
        .unwrap()
        .cert
        .pem();
    let error = create_tls_builder(&unrelated_cert)
        .connection_timeout(Duration::from_secs(1))
        .connect()
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::ConnectionLoss && error.to_string().contains("TLS"),
        "expected a ConnectionLoss error that contains `TLS`, got: {error}"
    );
}

/// Returns options for a server with the SASL user `me`. Writes the JAAS configuration to
/// `login_config`, which must outlive the server.
fn create_sasl_options(login_config: &tempfile::NamedTempFile) -> ServerOptions {
    let jaas_config = "Server { org.apache.zookeeper.server.auth.DigestLoginModule required \
        user_me=\"secret\"; };";
    std::fs::write(login_config, jaas_config).unwrap();
    ServerOptions::default()
        .setting(
            "authProvider.1",
            "org.apache.zookeeper.server.auth.SASLAuthenticationProvider",
        )
        .property(
            "java.security.auth.login.config",
            login_config.path().display(),
        )
}

#[tokio::test]
async fn sasl_digest_accepts_only_valid_password() {
    let login_config = tempfile::NamedTempFile::new().unwrap();
    let options = create_sasl_options(&login_config).property("zookeeper.fips-mode", false);
    let server = TestingServer::start_with(options).await.unwrap();

    let client = TestFixture::builder_with_retries(server.connect_string())
        .sasl_digest("me", "secret")
        .connect()
        .await
        .unwrap();
    assert_authenticated_across_sessions(&client, async || {
        server.expire_session(&client).await.unwrap()
    })
    .await;

    let create_invalid_builder = || {
        TestFixture::builder_with_retries(server.connect_string())
            .sasl_digest("me", "invalid-password")
            .connection_timeout(Duration::from_secs(600))
    };
    let error = await_with_timeout(create_invalid_builder().connect())
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::AuthFailed
            && !format!("{error:?} {:?}", create_invalid_builder()).contains("invalid-password")
    );
    let result = await_with_timeout(
        create_invalid_builder()
            .start()
            .unwrap()
            .get_data("/private"),
    )
    .await;
    assert_eq!(expect_error_kind(result), ErrorKind::AuthFailed);
}

/// On ZooKeeper 3.8, `zookeeper.fips-mode` does not affect SASL, so `connect` can succeed.
#[tokio::test]
async fn sasl_digest_authenticates_or_error_names_setting_in_fips_mode() {
    let login_config = tempfile::NamedTempFile::new().unwrap();
    let options = create_sasl_options(&login_config).property("zookeeper.fips-mode", true);
    let server = TestingServer::start_with(options).await.unwrap();
    let result = TestFixture::builder_with_retries(server.connect_string())
        .sasl_digest("me", "secret")
        .connect()
        .await;
    match result {
        Ok(client) => {
            client
                .create("/private")
                .acl([Acl::new(Permission::ALL, AuthId::authed())])
                .await
                .unwrap();
            assert_eq!(
                client.get_acl("/private").await.unwrap().0[0].scheme(),
                "sasl"
            );
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::AuthFailed);
            assert!(
                error.to_string().contains("zookeeper.fips-mode"),
                "expected an error that contains `zookeeper.fips-mode`, got: {error}"
            );
        }
    }
}

#[tokio::test]
async fn session_is_resumed_when_server_requires_sasl() {
    let login_config = tempfile::NamedTempFile::new().unwrap();
    let options = create_sasl_options(&login_config)
        .property("zookeeper.fips-mode", false)
        .property("zookeeper.sessionRequireClientSASLAuth", true);
    let server = TestingServer::start_with(options).await.unwrap();
    let builder = TestFixture::builder_with_retries(server.connect_string());
    let client = builder.sasl_digest("me", "secret").connect().await.unwrap();
    assert_session_is_resumed(&client, &server).await;
}
