//! Parses and validates a connect string, and reports common typos.

use std::fmt;
use std::net::Ipv6Addr;

use crate::error::{Error, ErrorKind, Result};
use crate::path::{self, find_syntax_error};

const DEFAULT_PORT: u16 = 2181;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Tcp,
    Tls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Server {
    pub host: String,
    pub port: u16,
    pub protocol: Protocol,
}

/// A validated server list. `Display` prints the format that `zookeeper-client` parses, without the
/// chroot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Servers {
    pub entries: Vec<Server>,
    /// The normalized chroot path, or an empty string if there is no chroot.
    pub chroot: String,
}

impl Servers {
    /// Parses `connect_string`. Servers without a scheme use `default_protocol`.
    pub fn parse(connect_string: &str, default_protocol: Protocol) -> Result<Self> {
        Self::parse_entries(connect_string, default_protocol).map_err(|cause| {
            // `cause` may quote `connect_string` too, so the message omits both values if
            // `connect_string` may contain credentials.
            let message = match connect_string.contains('@') {
                true => {
                    "cannot use the server list: the list appears to contain credentials; pass \
                     the credentials to digest_auth"
                        .into()
                }
                false => format!("cannot use the server list {connect_string:?}: {cause}"),
            };
            Error::without_path(ErrorKind::InvalidInput, message)
        })
    }

    fn parse_entries(connect_string: &str, default_protocol: Protocol) -> Result<Self, String> {
        let mut servers = Self {
            entries: Vec::new(),
            chroot: String::new(),
        };
        for entry in connect_string
            .split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty())
        {
            let (entry, protocol) = match entry.split_once("://") {
                None => (entry, default_protocol),
                Some(("tcp", remainder)) => (remainder, Protocol::Tcp),
                Some(("tcp+tls", remainder)) if default_protocol == Protocol::Tls => {
                    (remainder, Protocol::Tls)
                }
                Some(("tcp+tls", _)) => {
                    return Err("a tcp+tls:// server needs the builder's tls option".into());
                }
                Some((scheme, _)) => {
                    return Err(format!("the scheme {scheme:?} is neither tcp nor tcp+tls"));
                }
            };
            let (address, chroot) = entry.split_at(entry.find('/').unwrap_or(entry.len()));
            let chroot = if matches!(chroot, "" | "/") {
                Ok("")
            } else {
                path::normalize(chroot)
            };
            let chroot = chroot.map_err(|error| error.to_string())?;
            check_chroot(chroot)?;
            if !servers.chroot.is_empty() && servers.chroot != chroot {
                return Err("the chroot must appear once, after the last server".into());
            }
            servers.chroot = chroot.into();
            servers
                .entries
                .push(Server::parse(address.trim_end(), protocol)?);
        }
        if servers.entries.is_empty() {
            Err("the list contains no server".into())
        } else {
            Ok(servers)
        }
    }
}

/// Checks `chroot` for typos. The chroot is the last part of the connect string, so it would
/// include any text that follows a wrong separator. A client with such a chroot would acquire
/// different locks than a correctly configured client.
fn check_chroot(chroot: &str) -> Result<(), String> {
    let is_separator = |character: char| {
        character.is_whitespace() || ";|#?&\u{3001}\u{ff0c}\u{ff1b}".contains(character)
    };
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let cause = if let Some(separator) = chroot.chars().find(|&character| is_separator(character)) {
        format!("contains {separator:?}; put commas between servers, and nothing after the chroot")
    } else if chroot.split('/').any(|segment| {
        segment
            .rsplit_once(':')
            .is_some_and(|(_, port)| is_port(port))
    }) {
        "contains a port; write host:port/chroot".into()
    } else if let Some(cause) = find_syntax_error(chroot) {
        cause
    } else {
        return Ok(());
    };
    Err(format!("the chroot {chroot:?} {cause}"))
}

impl Server {
    fn parse(address: &str, protocol: Protocol) -> Result<Self, String> {
        let (host, port) = match address.rsplit_once(':') {
            Some((host, port)) if !address.ends_with(']') => (host, Some(port)),
            _ => (address, None),
        };
        let host = match host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
        {
            Some(ip_address) if ip_address.parse::<Ipv6Addr>().is_ok() => ip_address,
            None if !host.is_empty()
                && host
                    .chars()
                    .all(|character| character.is_alphanumeric() || ".-_".contains(character)) =>
            {
                host
            }
            _ => {
                return Err(format!(
                    "{address:?} is not host:port; put commas between servers, and IPv6 addresses \
                     in [brackets]"
                ));
            }
        };
        let port = port.map_or(Some(DEFAULT_PORT), |port| {
            port.parse().ok().filter(|&port| port != 0)
        });
        let port =
            port.ok_or_else(|| format!("the port of {address:?} is not a number from 1 to 65535"))?;
        Ok(Self {
            host: host.into(),
            port,
            protocol,
        })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if self.protocol == Protocol::Tls {
            f.write_str("tcp+tls://")?;
        }
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server_strings: Vec<_> = self.entries.iter().map(Server::to_string).collect();
        f.write_str(&server_strings.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::{Protocol, Servers};

    #[test]
    fn parse_normalizes_whitespace_and_separators() {
        let expected_servers = Servers::parse("a:2181,b:2181/app", Protocol::Tcp).unwrap();
        for input in [
            "a, b/app",
            " a:2181 ,\nb:2181/app/\n",
            "a,,b /app",
            "a/app,b/app",
            "tcp://a/,b/app,",
        ] {
            assert_eq!(
                Servers::parse(input, Protocol::Tcp).unwrap(),
                expected_servers,
                "{input:?}"
            );
        }
    }

    #[test]
    fn display_matches_zookeeper_client_format() {
        let servers = Servers::parse("[::1],tcp://b:1,[::1]:5/x@y", Protocol::Tls).unwrap();
        assert_eq!(
            servers.to_string(),
            "tcp+tls://[::1]:2181,b:1,tcp+tls://[::1]:5"
        );
        assert_eq!(servers.chroot, "/x@y");
    }

    #[test]
    fn parse_names_cause_for_invalid_list() {
        for (input, expected_cause) in [
            (" ", "no server"),
            ("/app", "not host:port"),
            ("a:1 b:2", "commas"),
            ("a:1;b:2", "commas"),
            ("::1", "brackets"),
            ("a:", "port"),
            ("a:0", "port"),
            ("a:70000", "port"),
            ("a/x,b/y", "chroot"),
            ("a/x,b", "chroot"),
            ("a/x//y", "two slashes"),
            ("a/x b/x", "commas"),
            ("a/x;b/x", "commas"),
            ("a/x|b/x", "commas"),
            ("a/x\u{ff0c}b/x", "commas"),
            ("a/x # production", "nothing after"),
            ("a/x /", "nothing after"),
            ("a/x?timeout=5", "nothing after"),
            ("a/x:2181", "host:port/chroot"),
            ("a/x\"", "quote"),
            ("a/${CHROOT}", "variable"),
            ("a/x\u{200b}", "invisible"),
            ("zk://a", "scheme"),
            ("tcp+tls://a", "tls option"),
            ("tcp://me:hunter2@a", "credentials"),
            ("me:hunter2/x@a", "credentials"),
        ] {
            let message = Servers::parse(input, Protocol::Tcp)
                .unwrap_err()
                .to_string();
            assert!(
                message.contains(expected_cause) && !message.contains("hunter2"),
                "{input:?}: {message}"
            );
        }
    }
}
