package plugin

import (
	"context"

	"github.com/hashicorp/hcl/v2/hcldec"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"connectguard/plugin/internal/pb"
)

func (*driverServer) TaskConfigSchema(context.Context, *pb.TaskConfigSchemaRequest) (*pb.TaskConfigSchemaResponse, error) {
	return &pb.TaskConfigSchemaResponse{Spec: specProto(hcldec.ObjectSpec{})}, nil
}

func (*driverServer) Capabilities(context.Context, *pb.CapabilitiesRequest) (*pb.CapabilitiesResponse, error) {
	return &pb.CapabilitiesResponse{Capabilities: &pb.DriverCapabilities{
		NetworkIsolationModes: []pb.NetworkIsolationMode{pb.NetworkIsolationMode_NETWORK_HOST, pb.NetworkIsolationMode_NETWORK_GROUP},
	}}, nil
}

func (s *driverServer) StartTask(context.Context, *pb.StartTaskRequest) (*pb.StartTaskResponse, error) {
	return nil, status.Error(codes.FailedPrecondition, s.driver.StartTask().Error())
}
