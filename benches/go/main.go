// The benchmarks' Go programs. Usage: load SERVER ADDRESS, or load CLIENT ADDRESS COUNT.
package main

import (
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"time"
)

var servers = map[string]func(net.Listener) error{"echo": serveEcho, "http": serveHTTP, "grpc": serveGRPC}

// Each returns the operation to time.
var clients = map[string]func(address string) func(){
	"exchange": exchange, "datagram": datagram, "reconnect": reconnect, "stream": stream, "get": get, "call": call,
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	verb, address := os.Args[1], os.Args[2]
	if serve, found := servers[verb]; found {
		log.Fatal(serve(must(net.Listen("tcp", address))))
	}
	operation, count := clients[verb](address), must(strconv.Atoi(os.Args[3]))
	operation()
	began := time.Now()
	for range count {
		operation()
	}
	rate := float64(count) / time.Since(began).Seconds()
	if verb == "stream" {
		rate *= chunk * 8e-9
	}
	fmt.Printf(`{"rate": %g}`, rate)
}
