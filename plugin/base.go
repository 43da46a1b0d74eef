package plugin

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"connectguard/driver"
	"connectguard/internal/config"
	"connectguard/internal/text"
	"connectguard/internal/version"
	"connectguard/plugin/internal/pb"
)

const driverAPIVersion = "v0.1.0"

type baseServer struct {
	pb.UnimplementedBasePluginServer
	driver *driver.Driver
}

func (*baseServer) PluginInfo(context.Context, *pb.PluginInfoRequest) (*pb.PluginInfoResponse, error) {
	return &pb.PluginInfoResponse{
		Type: pb.PluginType_PLUGIN_TYPE_DRIVER, Name: driver.Name,
		PluginApiVersions: []string{driverAPIVersion}, PluginVersion: version.Version,
	}, nil
}

func (*baseServer) ConfigSchema(context.Context, *pb.ConfigSchemaRequest) (*pb.ConfigSchemaResponse, error) {
	return &pb.ConfigSchemaResponse{Spec: specProto(config.Schema())}, nil
}

func (s *baseServer) SetConfig(ctx context.Context, request *pb.SetConfigRequest) (*pb.SetConfigResponse, error) {
	var written config.Config
	value, err := decodeBlock(request.GetMsgpackConfig(), config.Schema())
	if err == nil {
		written, err = config.FromValue(value)
	}
	if err == nil {
		err = s.driver.Configure(ctx, written)
	}
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, "connectguard: "+text.Line(err.Error()))
	}
	return &pb.SetConfigResponse{}, nil
}
