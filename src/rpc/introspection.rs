//! The standard health and reflection services, which every Berth server offers.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, Service, http},
    server::NamedService,
    service::Routes,
};
use tonic_reflection::server::Builder;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Routes that describe `services` and report them as serving.
pub async fn introspection_routes(services: &'static [&'static str]) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    for name in services {
        reporter.set_service_status(name, tonic_health::ServingStatus::Serving).await;
    }
    let routes = Routes::new(health).add_service(Reflection::<false>(services));
    routes.add_service(Reflection::<true>(services))
}

/// gRPC reflection, in its `v1alpha` or its `v1` form. It parses the descriptors only when it is
/// called, which saves each executor the time and the memory.
#[derive(Clone)]
struct Reflection<const ALPHA: bool>(&'static [&'static str]);

impl<const ALPHA: bool> NamedService for Reflection<ALPHA> {
    const NAME: &'static str = match ALPHA {
        true => "grpc.reflection.v1alpha.ServerReflection",
        false => "grpc.reflection.v1.ServerReflection",
    };
}

impl<const ALPHA: bool> Service<http::Request<Body>> for Reflection<ALPHA> {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let builder = Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        let builder = self.0.iter().fold(builder, |builder, name| builder.with_service_name(*name));
        let response = match ALPHA {
            true => builder.build_v1alpha().map(|mut service| service.call(request)),
            false => builder.build_v1().map(|mut service| service.call(request)),
        };
        response.unwrap_or_else(|error| {
            Box::pin(async move { Ok(Status::internal(error.to_string()).into_http()) })
        })
    }
}
