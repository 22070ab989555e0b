//! The certificate authority: made by whichever replica starts first, and kept in a Secret.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use hostlane_api::tls::{self, Credentials};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, SubjectPublicKeyInfo,
};

use crate::events::is_conflict;
use crate::release;

/// The name of both the Secret and the ConfigMap.
const OBJECT_NAME: &str = "hostlane-ca";
const CERTIFICATE_KEY: &str = "ca.crt";
const PRIVATE_KEY: &str = "ca.key";

const NODE_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "hostlane authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }

    /// Loads or creates the Secret, and publishes its certificate in the ConfigMap that routers mount.
    pub async fn establish(client: &Client, namespace: &str) -> anyhow::Result<Self> {
        let account =
            Api::<ServiceAccount>::namespaced(client.clone(), namespace).get(release::CONTROLLER).await;
        let owner = account.context("reading the controller's ServiceAccount")?.owner_ref(&());
        let metadata = ObjectMeta {
            name: Some(OBJECT_NAME.into()),
            labels: Some([("app.kubernetes.io/name".into(), "hostlane".into())].into()),
            owner_references: Some(owner.into_iter().collect()),
            ..ObjectMeta::default()
        };
        let authority =
            Self::load_or_create(Api::namespaced(client.clone(), namespace), metadata.clone()).await;
        let authority = authority.with_context(|| format!("Secret {namespace}/{OBJECT_NAME}"))?;
        let published = authority.publish(Api::namespaced(client.clone(), namespace), metadata).await;
        published.with_context(|| format!("ConfigMap {namespace}/{OBJECT_NAME}"))?;
        Ok(authority)
    }

    async fn load_or_create(secrets: Api<Secret>, metadata: ObjectMeta) -> anyhow::Result<Self> {
        if secrets.get_opt(OBJECT_NAME).await?.is_none() {
            let new = Self::generate()?;
            let data = [(CERTIFICATE_KEY, new.certificate), (PRIVATE_KEY, new.issuer.key().serialize_pem())];
            let data = data.map(|(key, pem)| (key.into(), ByteString(pem.into())));
            let secret =
                Secret { metadata, data: Some(data.into()), immutable: Some(true), ..Secret::default() };
            match secrets.create(&PostParams::default(), &secret).await {
                Err(error) if !is_conflict(&error) => return Err(error.into()),
                _ => {}
            }
        }
        let mut data = secrets.get(OBJECT_NAME).await?.data.unwrap_or_default();
        let mut pem =
            |key| anyhow::Ok(String::from_utf8(data.remove(key).with_context(|| format!("no {key}"))?.0)?);
        let (certificate, key) = (pem(CERTIFICATE_KEY)?, KeyPair::from_pem(&pem(PRIVATE_KEY)?)?);
        Ok(Self { issuer: Issuer::from_ca_cert_pem(&certificate, key)?, certificate })
    }

    async fn publish(&self, maps: Api<ConfigMap>, metadata: ObjectMeta) -> kube::Result<()> {
        let data = Some(BTreeMap::from([(CERTIFICATE_KEY.into(), self.certificate.clone())]));
        let params = PostParams::default();
        match maps.get_opt(OBJECT_NAME).await? {
            Some(map) if map.data == data => Ok(()),
            Some(map) => maps.replace(OBJECT_NAME, &params, &ConfigMap { data, ..map }).await.map(drop),
            None => {
                maps.create(&params, &ConfigMap { metadata, data, ..ConfigMap::default() }).await.map(drop)
            }
        }
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A replica's own credentials. They need no expiry: the key never leaves its memory.
    pub fn certify_controller(&self) -> Result<Credentials, rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = leaf(tls::CONTROLLER_NAME.into())?;
        params.extended_key_usages = vec![ServerAuth];
        let certificate = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Credentials { authority: self.certificate.clone(), certificate, key: key.serialize_pem() })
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
