//! An ordinary tonic server, and a client that calls it 100 times on each of 100 connections.
//! The `apps` suite runs both in pods. Any service would do, so it borrows one that is already generated.

use hostlane_api::pod::pod_client::PodClient;
use hostlane_api::pod::pod_server::{Pod, PodServer};
use hostlane_api::pod::{
    DialReply, DialRequest, InterceptReply, InterceptRequest, ListenReply, ListenRequest,
};
use tokio::task::JoinSet;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

type Failure = Box<dyn std::error::Error + Send + Sync>;

struct EvenPorts;

#[tonic::async_trait]
impl Pod for EvenPorts {
    async fn dial(&self, request: Request<DialRequest>) -> Result<Response<DialReply>, Status> {
        Ok(Response::new(DialReply { granted: request.get_ref().port.is_multiple_of(2) }))
    }

    async fn listen(&self, _: Request<ListenRequest>) -> Result<Response<ListenReply>, Status> {
        Ok(Response::new(ListenReply::default()))
    }

    async fn intercept(&self, _: Request<InterceptRequest>) -> Result<Response<InterceptReply>, Status> {
        Ok(Response::new(InterceptReply::default()))
    }
}

async fn call(url: String) -> Result<u32, Failure> {
    let mut answered = 0;
    for _ in 0..25 {
        let mut client = PodClient::connect(url.clone()).await?;
        for port in 0..100 {
            let reply = client.dial(DialRequest { port, ..DialRequest::default() }).await?;
            answered += u32::from(reply.get_ref().granted == port.is_multiple_of(2));
        }
    }
    Ok(answered)
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => {
            Server::builder().serve(address.parse()?, PodServer::new(EvenPorts)).await?;
        }
        [role, address] if role == "call" => {
            let callers: JoinSet<_> = (0..4).map(|_| call(format!("http://{address}"))).collect();
            println!("{}", callers.join_all().await.into_iter().sum::<Result<u32, Failure>>()?);
        }
        _ => return Err("usage: grpc-load serve|call ADDRESS".into()),
    }
    Ok(())
}
