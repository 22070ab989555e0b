//! The certificate authority: what it signs, and in [`secret`] where it is kept.

pub mod secret;

use std::time::{Duration, SystemTime};

use hostlane_api::tls::{self, Credentials};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SubjectPublicKeyInfo,
};

const NODE_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

pub struct Authority {
    certificate: String,
    /// Further certificates, of the authorities before and after this one in a rotation.
    also_trusted: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "hostlane authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key)?.pem();
        Ok(Self { certificate, also_trusted: String::new(), issuer: Issuer::new(params, key) })
    }

    /// `None` unless both can be read, and belong together.
    pub fn from_pem(certificate: &str, key: &str) -> Option<Self> {
        let key = KeyPair::from_pem(key).ok()?;
        tls::public_key(certificate).filter(|certified| *certified == key.subject_public_key_info())?;
        Some(Self {
            certificate: format!("{}\n", certificate.trim()),
            also_trusted: String::new(),
            issuer: Issuer::from_ca_cert_pem(certificate, key).ok()?,
        })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// What everyone is to trust.
    pub fn bundle(&self) -> String {
        format!("{}{}", self.certificate, self.also_trusted)
    }

    /// A replica's own credentials. They need no expiry: the key never leaves its memory.
    pub fn certify_server(&self, name: &str) -> Result<Credentials, rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = leaf(name.into())?;
        params.extended_key_usages = vec![ServerAuth];
        let certificate = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Credentials { authority: self.bundle(), certificate, key: key.serialize_pem() })
    }

    /// The applicant supplies the key and nothing else.
    pub fn certify_node(&self, node: &str, public_key: &[u8]) -> Result<String, rcgen::Error> {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = rcgen::date_time_ymd(1970, 1, 1) + since_1970;
        let mut params = leaf(tls::certified_name(node))?;
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        (params.not_before, params.not_after) = (now - CLOCK_SKEW, now + NODE_LIFETIME);
        Ok(params.signed_by(&SubjectPublicKeyInfo::from_der(public_key)?, &self.issuer)?.pem())
    }
}

fn leaf(name: String) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new([name])?;
    params.distinguished_name.push(DnType::CommonName, "hostlane");
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}
