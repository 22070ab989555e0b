// HTTP and gRPC, as most Go services speak them.
package main

import (
	"context"
	"io"
	"net"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

func serveHTTP(listener net.Listener) error {
	page := make([]byte, 1024)
	return http.Serve(listener, http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) {
		reply.Write(page)
	}))
}

func get(address string) func() {
	return func() {
		reply := must(http.Get("http://" + address))
		must(io.Copy(io.Discard, reply.Body))
		reply.Body.Close()
	}
}

func serveGRPC(listener net.Listener) error {
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	return server.Serve(listener)
}

func call(address string) func() {
	plain := grpc.WithTransportCredentials(insecure.NewCredentials())
	client := healthpb.NewHealthClient(must(grpc.NewClient("passthrough:///"+address, plain)))
	return func() { must(client.Check(context.Background(), &healthpb.HealthCheckRequest{})) }
}
